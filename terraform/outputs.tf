output "stack_name" {
  description = "The value for the command's --stack, and the lifecycle hook's name."
  value       = aws_cloudformation_stack.this.name
}

output "alarm_topic_arn" {
  description = "The SNS topic that hears of alarms."
  value       = lookup(aws_cloudformation_stack.this.outputs, "AlarmTopic", null)
}

output "aws_auth_map_roles" {
  description = "For a cluster with no access entries, the YAML to add to mapRoles in aws-auth. Otherwise null."
  value       = lookup(aws_cloudformation_stack.this.outputs, "AwsAuthMapRoles", null)
}

output "gate_url" {
  description = "For `offramp manifests --gate-url`, with the token. Null while the gate is off."
  value       = try("${aws_cloudformation_stack.this.outputs["GateUrl"]}${local.gate_token}", null)
  sensitive   = true
}

output "stack_outputs" {
  description = "All of the stack's outputs, by their names in the template."
  value       = aws_cloudformation_stack.this.outputs
}
