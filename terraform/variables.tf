# The module's own inputs. The stack's are in parameters.tf.

variable "name" {
  description = "The stack's name, which is also that of the lifecycle hook and of the table."
  type        = string
  default     = "offramp"
  nullable    = false

  validation {
    condition     = can(regex("^[A-Za-z][A-Za-z0-9-]{2,57}$", var.name))
    error_message = "The name must be 3 to 58 letters, digits or hyphens, and start with a letter."
  }
}

variable "auto_scaling_groups" {
  description = "The names of the Auto Scaling groups that get the lifecycle hook, under keys that are known before they exist."
  type        = map(string)
  default     = {}
  nullable    = false
}

variable "code_bucket" {
  description = "An S3 bucket in the same region for the zips and the template. If null, the module makes one."
  type        = object({ name = string })
  default     = null
}

variable "tags" {
  description = "Tags for the stack, which CloudFormation copies to its resources, and for the bucket."
  type        = map(string)
  default     = {}
  nullable    = false
}
