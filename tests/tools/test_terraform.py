"""Applies the module with the real AWS provider, since a mocked one hides what that does with a changed parameter.

The first apply is of the last release, so the rest also show that its state goes on working.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from threading import Thread

from cloudformation import StandIn

REPOSITORY = Path(__file__).resolve().parents[2]
RELEASED = "4769ee6"
ROOT = """
provider "aws" {
  region                      = "us-east-1"
  s3_use_path_style           = true
  skip_credentials_validation = true
  skip_metadata_api_check     = true
  skip_requesting_account_id  = true
}
"""
BASE = {"vpc_id": "vpc-0123abcd", "code_bucket": {"name": "code"}, "create_access_entries": True}
SET = {
    "cluster_name": "prod",
    "subnet_ids": ["subnet-0a"],
    "security_group_ids": ["sg-0a"],
    "vpc_owner_account_id": "444455556666",
    "alarm_topic_arn": "arn:aws:sns:us-east-1:111122223333:alarms",
    "permissions_boundary_arn": "arn:aws:iam::111122223333:policy/platform",
    "gate_mode": "act",
    "gate_reserved_concurrency": 80,
    "reap_reserved_concurrency": 8,
    "tags": {"team": "platform"},
}
# As the changelog has them.
NEW_DEFAULTS = {"InstallHooks": "true", "ReapMode": "auto", "SweepKinds": "cni,trunk,branch,cilium"}
OLD_DEFAULTS = {"install_hooks": False, "reap_mode": "observe", "sweep_kinds": ["cni", "trunk", "branch"]}
UNBOUNDED = {"gate_reserved_concurrency": None, "reap_reserved_concurrency": None}
EMPTIED = ["ClusterName", "SubnetIds", "SecurityGroupIds", "VpcOwnerAccountId", "AlarmTopicArn", "PermissionsBoundaryArn"]


def tofu(folder: Path, server: StandIn, *arguments: str) -> None:
    endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
    command = ["tofu", f"-chdir={folder / 'terraform'}", *arguments, "-no-color"]
    done = subprocess.run(command, env=os.environ | endpoint, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def apply(folder: Path, server: StandIn, variables: dict[str, object]) -> dict[str, str]:
    (folder / "terraform/terraform.tfvars.json").write_text(json.dumps(BASE | variables))
    tofu(folder, server, "apply", "-auto-approve")
    return server.stack.parameters


def main(dist: Path, folder: Path) -> None:
    server = StandIn()
    Thread(target=server.serve_forever, daemon=True).start()
    folder.mkdir()
    released = subprocess.check_output(["git", "-C", REPOSITORY, "archive", RELEASED, "terraform", "template.yaml"])
    subprocess.run(["tar", "--extract", "--directory", folder], input=released, check=True)
    shutil.copy(dist / "offramp-drain.zip", folder)
    (folder / "terraform/provider.tf").write_text(ROOT)
    tofu(folder, server, "init", f"-plugin-dir={os.environ['OFFRAMP_TOOLS']}/tofu/plugins")
    before = apply(folder, server, SET)
    # That goes by the zips, which are stand-ins here.
    before.pop("Architecture")

    shutil.copytree(dist, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".terraform*"))
    previous = "p" * 32
    upgraded = apply(folder, server, SET | {"gate_previous_token": previous})
    changed = {name: upgraded[name] for name, value in before.items() if upgraded[name] != value}
    assert changed == NEW_DEFAULTS | {"GatePreviousToken": previous}, changed

    way_back = apply(folder, server, SET | OLD_DEFAULTS)
    assert before.items() <= way_back.items(), before.items() - way_back.items()

    cleared = apply(folder, server, dict(UNBOUNDED))
    expected = dict.fromkeys([*EMPTIED, "GateToken", "GatePreviousToken"], "")
    expected |= {"GateReservedConcurrency": "none", "ReapReservedConcurrency": "none"}
    stale = {name: cleared[name] for name, value in expected.items() if cleared[name] != value}
    assert not stale and "team" not in server.stack.tags, f"these were not cleared: {stale}, {server.stack.tags}"
    assert server.creations == 1, "the stack was replaced"
    # Nothing is left to change.
    tofu(folder, server, "plan", "-detailed-exitcode")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
