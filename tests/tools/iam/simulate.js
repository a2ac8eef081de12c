// Reads a JSON list of IAM simulations on stdin, and prints the decision on each as a JSON list.
import { json } from "node:stream/consumers";

import { runSimulation } from "@cloud-copilot/iam-simulate";

const decisions = [];
for (const simulation of await json(process.stdin)) {
  const answer = await runSimulation({ serviceControlPolicies: [], resourceControlPolicies: [], ...simulation }, {});
  if (answer.resultType === "error") {
    throw new Error(`cannot simulate ${JSON.stringify(simulation.request)}: ${JSON.stringify(answer.errors)}`);
  }
  decisions.push(answer.overallResult);
}
console.log(JSON.stringify(decisions));
