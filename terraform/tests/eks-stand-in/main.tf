# Takes the place of terraform-aws-modules/eks when the example is validated, so that no test downloads a module.

variable "name" {}
variable "kubernetes_version" {}
variable "vpc_id" {}
variable "subnet_ids" {}
variable "endpoint_public_access" {}
variable "enable_cluster_creator_admin_permissions" {}
variable "addons" {}
variable "eks_managed_node_groups" {}

output "cluster_name" {
  value = var.name
}

output "eks_managed_node_groups" {
  value = { for key in keys(var.eks_managed_node_groups) : key => { node_group_autoscaling_group_names = ["eks-${key}"] } }
}
