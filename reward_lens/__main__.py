from reward_lens.cli import main

main()
