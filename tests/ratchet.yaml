# What the traffic's storm counts over each range of seeds. No count may rise.
# `bench ratchet END` rewrites a section, and docs/performance.md says what each count means.

seeds 0..10000:
  wrongly_clean: {no_fault: 0, faults: 3}
  at_risk_with_no_loss: {no_fault: 320, faults: 313}
  unproved: {no_fault: 518, faults: 1011}
  worse: {no_fault: 226, faults: 427}
  lost_above_least: {no_fault: 823537, faults: 1764566}
  dark_for_longer: {no_fault: 20, faults: 48}
  out_of_turn: {no_fault: 0, faults: 2}
  unforetold: {no_fault: 0, faults: 0}

seeds 0..300:
  wrongly_clean: {no_fault: 0, faults: 0}
  at_risk_with_no_loss: {no_fault: 5, faults: 13}
  unproved: {no_fault: 16, faults: 36}
  worse: {no_fault: 5, faults: 15}
  lost_above_least: {no_fault: 14716, faults: 19980}
  dark_for_longer: {no_fault: 0, faults: 0}
  out_of_turn: {no_fault: 0, faults: 0}
  unforetold: {no_fault: 0, faults: 0}
