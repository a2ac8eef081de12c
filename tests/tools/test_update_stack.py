"""Runs `update-stack` with stand-ins for the AWS CLI and SAM. The query goes through the AWS CLI's own JMESPath."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

AWS = """
import json, os, sys, jmespath
if os.environ["STACKS"] == "denied":
    sys.exit("access denied")
for row in jmespath.search(sys.argv[sys.argv.index("--query") + 1], json.loads(os.environ["STACKS"])):
    print(*row, sep="\\t")
"""
SAM = "import json, sys; print(json.dumps(sys.argv[1:]))"


def deploys_with(script: Path, stacks: str, *arguments: str) -> list[str] | None:
    """What SAM is given after its fixed flags. None if it is not run."""
    with TemporaryDirectory() as folder:
        for name, code in {"aws": AWS, "sam": SAM}.items():
            Path(folder, name).write_text(f"#!{sys.executable}\n{code}")
            Path(folder, name).chmod(0o755)
        env = {"PATH": f"{folder}{os.pathsep}{os.defpath}", "STACKS": stacks}
        done = subprocess.run([script, *arguments], env=env, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        assert not done.stdout, done.stdout
        return None
    words: list[str] = json.loads(done.stdout)
    return words[words.index("--no-fail-on-empty-changeset") + 1 :]


def main(script: Path) -> None:
    tags = [{"Key": "team", "Value": "platform"}, {"Key": "cost centre", "Value": "$(a b)=*"}]
    assert deploys_with(script, json.dumps({"Stacks": [{"Tags": tags}]}), "offramp", "DrainMode=act") == [
        *["--parameter-overrides", "DrainMode=act"],
        *["--tags", '"team"="platform"', '"cost centre"="$(a b)=*"'],
    ]
    for untagged in ['{"Stacks": [{"Tags": []}]}', '{"Stacks": [{}]}']:
        assert deploys_with(script, untagged, "offramp") == []
    assert deploys_with(script, "denied", "offramp") is None
    assert deploys_with(script, '{"Stacks": [{}]}', "DrainMode=act") is None


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
