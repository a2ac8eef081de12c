#!/usr/bin/env bash
# Packages stand-ins for the named functions' binaries, and checks all in the folder that is not compiled.
set -euo pipefail
cd "$(dirname "$0")/../.."
PATH="$OFFRAMP_TOOLS/python/bin:$OFFRAMP_TOOLS/tofu/bin:$PATH"
tools=$PWD/tests/tools
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

for name in offramp "$@"; do
  mkdir -p "$work/built/$name"
  echo "$name" >"$work/built/$name/bootstrap"
done
mkdir "$work/dist"
echo "an operator's" >"$work/dist/samconfig.toml"
for architecture in x86_64 arm64; do
  python deploy/package.py --architecture "$architecture" "$work/built" "$work/dist" "$@"
done
cfn-lint template.yaml "$work/dist/template.yaml"
# GovCloud has no function URLs, and a stack with the gate off needs none.
cfn-lint --regions us-gov-west-1 eu-central-2 --template template.yaml

cd "$work/dist"
sha256sum --check --quiet SHA256SUMS
test -f samconfig.toml
python -B "$tools/test_update_stack.py" ./update-stack
grep -q 'AllowedValues: \[arm64\]' template.yaml
for name in "$@"; do
  python -m zipfile --extract "$name.zip" "$work/unzipped"
  cmp "$work/unzipped/bootstrap" "$work/built/$name/bootstrap"
done

# The provider is mocked, or talks to a stand-in. These keep it from finding real credentials all the same.
export AWS_ACCESS_KEY_ID=none AWS_SECRET_ACCESS_KEY=none AWS_EC2_METADATA_DISABLED=true AWS_ENDPOINT_URL=http://127.0.0.1:9
sed -i -e 's|"terraform-aws-modules/eks/aws"|"../../tests/eks-stand-in"|' -e '/^  version = "~>/d' terraform/examples/eks/main.tf
for folder in terraform terraform/examples/eks; do
  tofu -chdir="$folder" init -no-color -plugin-dir="$OFFRAMP_TOOLS/tofu/plugins" >/dev/null
  tofu -chdir="$folder" validate -no-color
done
tofu -chdir=terraform test -no-color
python -B "$tools/test_terraform.py" "$work/dist" "$work/applied"
