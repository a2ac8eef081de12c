# These run in a packaged folder, beside its zips: `make test-dist`.

mock_provider "aws" {
  mock_resource "aws_s3_bucket" {
    defaults = { id = "made" }
  }

  mock_resource "aws_cloudformation_stack" {
    defaults = { outputs = { GateUrl = "https://gate.example/" } }
  }

  mock_data "aws_region" {
    defaults = { region = "cn-north-1" }
  }

  mock_data "aws_partition" {
    defaults = { dns_suffix = "amazonaws.com.cn" }
  }
}

variables {
  vpc_id = "vpc-0123abcd"
}

run "deploys_the_template_with_each_function_pointing_at_its_uploaded_zip" {
  assert {
    condition = toset(flatten(regexall("CodeUri: (.*)", aws_s3_object.template.content))) == toset([
      for zip in aws_s3_object.zip : "s3://made/${zip.key}"
    ])
    error_message = "The functions and the uploaded zips differ."
  }

  assert {
    condition     = strcontains(aws_s3_object.zip["offramp-drain.zip"].key, filesha256("../offramp-drain.zip"))
    error_message = "New code would keep its address, and not be deployed."
  }

  assert {
    condition     = aws_cloudformation_stack.this.template_url == "https://s3.cn-north-1.amazonaws.com.cn/made/${aws_s3_object.template.key}"
    error_message = "The stack is not made from the uploaded template."
  }
}

run "has_the_templates_defaults" {
  assert {
    condition = alltrue([
      for name, value in aws_cloudformation_stack.this.parameters : value == try(
        regex("(?m)^  ${name}:\n(?:    .*\n)*?    Default: \"?([^\"\n]*)", file("../template.yaml"))[0],
        var.vpc_id,
      )
    ])
    error_message = "A variable's default is not the template's."
  }
}

run "passes_numbers_flags_and_lists_as_the_template_spells_them" {
  variables {
    max_drain_seconds         = 3600
    install_hooks             = false
    subnet_ids                = ["subnet-0a", "subnet-0b"]
    security_group_ids        = ["sg-0a"]
    reap_reserved_concurrency = null
    tags                      = { team = "platform" }
  }

  assert {
    condition = [
      for name in ["MaxDrainSeconds", "InstallHooks", "SubnetIds", "ReapReservedConcurrency"] :
      aws_cloudformation_stack.this.parameters[name]
    ] == ["3600", "false", "subnet-0a,subnet-0b", "none"]
    error_message = "A parameter is wrong."
  }

  assert {
    condition     = aws_cloudformation_stack.this.tags["team"] == "platform"
    error_message = "The stack has no tags."
  }
}

run "passes_no_token_without_a_gate" {
  assert {
    condition     = !contains(keys(aws_cloudformation_stack.this.parameters), "GateToken")
    error_message = "Every plan would show a change."
  }
}

run "makes_a_token_for_the_gate" {
  variables {
    cluster_name          = "prod"
    create_access_entries = true
    gate_mode             = "act"
  }

  assert {
    condition     = can(regex("^[0-9A-Za-z]{32,}$", aws_cloudformation_stack.this.parameters["GateToken"]))
    error_message = "The template would refuse the token."
  }

  assert {
    condition     = output.gate_url == "https://gate.example/${aws_cloudformation_stack.this.parameters["GateToken"]}"
    error_message = "The URL does not end in the stack's token."
  }

  assert {
    condition     = !issensitive(local.left_out)
    error_message = "A plan would hide every parameter."
  }
}

run "uses_a_given_token" {
  command = plan

  variables {
    cluster_name          = "prod"
    create_access_entries = true
    gate_mode             = "observe"
    gate_token            = "0123456789abcdef0123456789abcdef"
  }

  assert {
    condition     = aws_cloudformation_stack.this.parameters["GateToken"] == var.gate_token
    error_message = "The given token is not used."
  }
}

run "puts_a_hook_that_lets_go_on_each_group" {
  command = plan

  variables {
    name                = "prod-offramp"
    auto_scaling_groups = { a = "workers-a", b = "workers-b" }
  }

  assert {
    condition = [
      for hook in aws_autoscaling_lifecycle_hook.this :
      "${hook.autoscaling_group_name} ${hook.name} ${hook.lifecycle_transition} ${hook.heartbeat_timeout} ${hook.default_result}"
      ] == [
      "workers-a prod-offramp autoscaling:EC2_INSTANCE_TERMINATING 300 CONTINUE",
      "workers-b prod-offramp autoscaling:EC2_INSTANCE_TERMINATING 300 CONTINUE",
    ]
    error_message = "The hooks are wrong."
  }
}

run "makes_no_access_entry_in_a_config_map_cluster" {
  command = plan

  variables {
    cluster_name = "prod"
  }

  override_data {
    target = data.aws_eks_cluster.this
    values = { access_config = [{ authentication_mode = "CONFIG_MAP", bootstrap_cluster_creator_admin_permissions = true }] }
  }

  assert {
    condition     = aws_cloudformation_stack.this.parameters["CreateAccessEntries"] == "false"
    error_message = "The stack would roll back."
  }
}

run "makes_access_entries_in_any_other_cluster" {
  command = plan

  variables {
    cluster_name = "prod"
  }

  override_data {
    target = data.aws_eks_cluster.this
    values = { access_config = [{ authentication_mode = "API_AND_CONFIG_MAP", bootstrap_cluster_creator_admin_permissions = true }] }
  }

  assert {
    condition     = aws_cloudformation_stack.this.parameters["CreateAccessEntries"] == "true"
    error_message = "The functions would have no way in."
  }
}

run "uses_a_given_bucket" {
  command = plan

  variables {
    code_bucket = { name = "ours" }
  }

  assert {
    condition     = length(aws_s3_bucket.code) == 0 && strcontains(aws_s3_object.template.content, "CodeUri: s3://ours/")
    error_message = "The given bucket is not used."
  }
}

run "refuses_a_name_that_no_stack_can_have" {
  command = plan

  variables {
    name = "my_stack"
  }

  expect_failures = [var.name]
}
