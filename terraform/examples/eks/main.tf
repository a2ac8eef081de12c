# A cluster from terraform-aws-modules/eks, with Offramp observing it. After `apply`:
#
#   aws eks update-kubeconfig --name prod
#   offramp manifests | kubectl apply -f -
#   offramp doctor --stack offramp

terraform {
  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = ">= 6.0"
    }
  }
}

variable "vpc_id" {
  description = "The cluster's VPC."
  type        = string
}

variable "subnet_ids" {
  description = "Private subnets in that VPC, with a route to a NAT gateway."
  type        = list(string)
}

module "eks" {
  source  = "terraform-aws-modules/eks/aws"
  version = "~> 21.0"

  name                                     = "prod"
  kubernetes_version                       = "1.34"
  vpc_id                                   = var.vpc_id
  subnet_ids                               = var.subnet_ids
  endpoint_public_access                   = true
  enable_cluster_creator_admin_permissions = true

  addons = {
    coredns    = {}
    kube-proxy = {}
    vpc-cni    = { before_compute = true }
  }

  eks_managed_node_groups = {
    workers = { instance_types = ["m6i.large"], min_size = 2, desired_size = 2, max_size = 10 }
  }
}

module "offramp" {
  source = "../.."

  vpc_id       = var.vpc_id
  cluster_name = module.eks.cluster_name
  drain_mode   = "observe"
  sweep_mode   = "observe"

  # The cluster does not exist yet, so its authentication mode cannot be looked up. That module allows access entries.
  create_access_entries = true

  auto_scaling_groups = {
    for key, group in module.eks.eks_managed_node_groups : key => group.node_group_autoscaling_group_names[0]
  }
}
