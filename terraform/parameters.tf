# The template's parameters, with its defaults. The template checks their values.

variable "vpc_id" {
  description = "The VPC that this stack looks after."
  type        = string
  nullable    = false
}

variable "cluster_name" {
  description = "The EKS cluster. Leave it empty in a VPC without Kubernetes."
  type        = string
  default     = ""
  nullable    = false
}

variable "drain_mode" {
  description = "With observe, drain logs what it would do and completes our hook at once."
  type        = string
  default     = "act"
  nullable    = false
}

variable "sweep_mode" {
  description = "With observe, sweep logs its verdicts and neither marks nor deletes an ENI."
  type        = string
  default     = "act"
  nullable    = false
}

variable "reap_mode" {
  description = "With observe, reap logs the Nodes and pods that it would delete. With auto, it acts when drain does."
  type        = string
  default     = "auto"
  nullable    = false
}

variable "audit_mode" {
  description = "The audit changes nothing, so act and observe are the same."
  type        = string
  default     = "act"
  nullable    = false
}

variable "gate_mode" {
  description = "With act, the gate holds evictions until a node has left its load balancers. With observe, or unless drain acts, it logs them."
  type        = string
  default     = "off"
  nullable    = false
}

variable "gate_token" {
  description = "The secret path of the gate's URL. If null, the module makes one."
  type        = string
  default     = null
  sensitive   = true
}

variable "gate_previous_token" {
  description = "While you change the token, the old one, which the gate then takes too. Clear it afterwards."
  type        = string
  default     = ""
  nullable    = false
  sensitive   = true
}

variable "gate_reserved_concurrency" {
  description = "The most gate invocations at once. Null in an account too small to reserve any."
  type        = number
  default     = 250
}

variable "gate_max_hold_seconds" {
  description = "The longest that the gate holds a node."
  type        = number
  default     = 420
  nullable    = false
}

variable "gate_autoscaler_hold_seconds" {
  description = "The longest that the gate holds a node for Cluster Autoscaler, which by default gives up after two minutes."
  type        = number
  default     = 90
  nullable    = false
}

variable "install_hooks" {
  description = "Keep our hook on the cluster's Auto Scaling groups, and on those tagged offramp/hook=<stack name>. `destroy` leaves these hooks: see Uninstalling in the docs."
  type        = bool
  default     = true
  nullable    = false
}

variable "max_drain_seconds" {
  description = "A drain's deadline. The group tag offramp/max-drain-seconds overrides it."
  type        = number
  default     = 1800
  nullable    = false
}

variable "nlb_settle_seconds" {
  description = "The least wait after leaving a target group whose protocol is not HTTP or HTTPS."
  type        = number
  default     = 120
  nullable    = false
}

variable "stop_delay_seconds" {
  description = "How long a pod that is an ip target must go on serving once it is told to stop. Behind an NLB, nlb_settle_seconds."
  type        = number
  default     = 15
  nullable    = false
}

variable "last_target_wait_seconds" {
  description = "The longest hold for a replacement when a group would lose its last healthy target."
  type        = number
  default     = 300
  nullable    = false
}

variable "exclude_cordoned" {
  description = "Take cordoned Nodes out of load balancers, unless half the cluster or more is cordoned."
  type        = bool
  default     = false
  nullable    = false
}

variable "api_share_percent" {
  description = "Our share of AWS's default API rate limits. Above 100 for raised quotas."
  type        = number
  default     = 50
  nullable    = false
}

variable "sweep_grace_seconds" {
  description = "How long an orphaned ENI stays marked before it is deleted."
  type        = number
  default     = 600
  nullable    = false
}

variable "sweep_kinds" {
  description = "The kinds of ENI that sweep may delete."
  type        = list(string)
  default     = ["cni", "trunk", "branch", "cilium"]
  nullable    = false
}

variable "sweep_max_deletes" {
  description = "The most ENIs that one run deletes."
  type        = number
  default     = 200
  nullable    = false
}

variable "subnet_ids" {
  description = "For a private or address-restricted cluster endpoint, the subnets for all functions but sweep."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "security_group_ids" {
  description = "With subnet_ids, security groups that may reach the cluster endpoint on port 443."
  type        = list(string)
  default     = []
  nullable    = false
}

variable "create_access_entries" {
  description = "False for a cluster that has only the aws-auth ConfigMap. If null, the cluster's authentication mode decides."
  type        = bool
  default     = null
}

variable "vpc_owner_account_id" {
  description = "For a VPC that another account shares with this one, that account."
  type        = string
  default     = ""
  nullable    = false
}

variable "architecture" {
  description = "The processor that the zips are built for. If null, it is that of this folder."
  type        = string
  default     = null
}

variable "log_retention_days" {
  description = "How long logs are kept."
  type        = number
  default     = 30
  nullable    = false
}

variable "reap_reserved_concurrency" {
  description = "The most reap invocations at once. Null in an account too small to reserve any."
  type        = number
  default     = 5
}

variable "alarm_topic_arn" {
  description = "An SNS topic of your own for the alarms. Leave it empty, and the stack makes one."
  type        = string
  default     = ""
  nullable    = false
}

variable "notify_on_ok" {
  description = "Also tell the topic when an alarm clears."
  type        = bool
  default     = false
  nullable    = false
}

variable "permissions_boundary_arn" {
  description = "A permissions boundary for each of the stack's roles."
  type        = string
  default     = ""
  nullable    = false
}

locals {
  parameters = {
    VpcId                     = var.vpc_id
    ClusterName               = var.cluster_name
    DrainMode                 = var.drain_mode
    SweepMode                 = var.sweep_mode
    ReapMode                  = var.reap_mode
    AuditMode                 = var.audit_mode
    GateMode                  = var.gate_mode
    GateToken                 = local.gate_token
    GatePreviousToken         = var.gate_previous_token
    GateReservedConcurrency   = var.gate_reserved_concurrency == null ? "none" : tostring(var.gate_reserved_concurrency)
    GateMaxHoldSeconds        = var.gate_max_hold_seconds
    GateAutoscalerHoldSeconds = var.gate_autoscaler_hold_seconds
    InstallHooks              = var.install_hooks
    MaxDrainSeconds           = var.max_drain_seconds
    NlbSettleSeconds          = var.nlb_settle_seconds
    StopDelaySeconds          = var.stop_delay_seconds
    LastTargetWaitSeconds     = var.last_target_wait_seconds
    ExcludeCordoned           = var.exclude_cordoned
    ApiSharePercent           = var.api_share_percent
    SweepGraceSeconds         = var.sweep_grace_seconds
    SweepKinds                = join(",", var.sweep_kinds)
    SweepMaxDeletes           = var.sweep_max_deletes
    SubnetIds                 = join(",", var.subnet_ids)
    SecurityGroupIds          = join(",", var.security_group_ids)
    CreateAccessEntries       = local.create_access_entries
    VpcOwnerAccountId         = var.vpc_owner_account_id
    Architecture              = var.architecture
    LogRetentionDays          = var.log_retention_days
    ReapReservedConcurrency   = var.reap_reserved_concurrency == null ? "none" : tostring(var.reap_reserved_concurrency)
    AlarmTopicArn             = var.alarm_topic_arn
    NotifyOnOk                = var.notify_on_ok
    PermissionsBoundaryArn    = var.permissions_boundary_arn
  }
}
