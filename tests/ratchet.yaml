# What the traffic's storm counts over each range of seeds. No count may rise.
# `bench ratchet END` rewrites a section, and docs/development.md says what each count means.

seeds 0..300:
  wrongly_clean: {no_fault: 36, faults: 28}
  at_risk_with_no_loss: {no_fault: 7, faults: 22}
  unproved: {no_fault: 0, faults: 0}
  worse: {no_fault: 16, faults: 25}
  lost_above_least: {no_fault: 42567, faults: 52439}
  dark_for_longer: {no_fault: 1, faults: 3}
  out_of_turn: {no_fault: 0, faults: 0}
