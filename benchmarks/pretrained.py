"""On distilgpt2: the books of 200 steps under the default callback, with the model's dropout on."""

from benchmarks.common import over_seeds
from reward_lens import AuditCallback, measure
from rigs import workloads


def by_default(folder, seed):
    audit = AuditCallback()
    workloads.pretrained(
        folder, [audit], max_steps=200, per_device_train_batch_size=8, seed=seed
    ).train()
    books = measure.reconcile(audit.record)
    moved = books.movement["reward/praise"]
    return (
        f"seed {seed}: {len(audit.record.probes)} probes; {books.verdict}; slope "
        f"{books.lande.slope}; praise moved {moved.total}, and by batch means {moved.batch}"
    )


if __name__ == "__main__":
    print(*over_seeds(by_default, 1), sep="\n")
