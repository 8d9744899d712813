"""Did a change of reward work: between two runs, or on the rollouts of one."""
