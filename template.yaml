AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Offramp lets an EKS or Auto Scaling node leave without a dropped request or a leaked address.

Parameters:
  VpcId:
    Type: AWS::EC2::VPC::Id
    Description: The VPC that this stack looks after.
  ClusterName:
    Type: String
    Description: The EKS cluster. Leave it empty in a VPC without Kubernetes.
    Default: ""
    AllowedPattern: '^[0-9A-Za-z_-]{0,100}$'
    ConstraintDescription: must be an EKS cluster's name, or empty
  DrainMode:
    Type: String
    Description: With observe, drain logs what it would do and completes our hook at once.
    Default: act
    AllowedValues: [act, observe, "off"]
  SweepMode:
    Type: String
    Description: With observe, sweep logs its verdicts and neither marks nor deletes an ENI.
    Default: act
    AllowedValues: [act, observe, "off"]
  ReapMode:
    Type: String
    Description: With observe, reap logs the Nodes and pods that it would delete. With auto, it acts when drain does.
    Default: auto
    AllowedValues: [act, auto, observe, "off"]
  AuditMode:
    Type: String
    Description: The audit changes nothing, so act and observe are the same.
    Default: act
    AllowedValues: [act, observe, "off"]
  GateMode:
    Type: String
    Description: With act, the gate holds evictions until a node has left its load balancers. With observe, or unless drain acts, it logs them.
    Default: "off"
    AllowedValues: [act, observe, "off"]
  GateToken:
    Type: String
    Description: The secret path of the gate's URL, required unless the gate is off. Try `openssl rand -hex 32`.
    NoEcho: true
    Default: ""
    AllowedPattern: '^([0-9A-Za-z_-]{32,256})?$'
    ConstraintDescription: must be 32 to 256 letters, digits, hyphens or underscores
  GatePreviousToken:
    Type: String
    Description: While you change GateToken, the old one, which the gate then takes too. Clear it afterwards.
    NoEcho: true
    Default: ""
    AllowedPattern: '^([0-9A-Za-z_-]{32,256})?$'
    ConstraintDescription: must be 32 to 256 letters, digits, hyphens or underscores
  GateReservedConcurrency:
    Type: String
    Description: The most gate invocations at once. Pass none in an account too small to reserve any.
    Default: "250"
    AllowedPattern: '^([1-9]\d{0,3}|none)?$'
    ConstraintDescription: must be a whole number from 1 to 9999, none or empty
  GateMaxHoldSeconds:
    Type: String
    Description: The longest that the gate holds a node.
    Default: "420"
    AllowedPattern: '^[1-9]\d{0,8}$'
    ConstraintDescription: must be a whole number from 1
  GateAutoscalerHoldSeconds:
    Type: String
    Description: The longest that the gate holds a node for Cluster Autoscaler, which by default gives up after two minutes.
    Default: "90"
    AllowedPattern: '^[1-9]\d{0,8}$'
    ConstraintDescription: must be a whole number from 1
  InstallHooks:
    Type: String
    Description: Keep our hook on the cluster's Auto Scaling groups, and on those tagged offramp/hook=<stack name>. The tag offramp/hook=none opts one out.
    Default: "true"
    AllowedValues: ["true", "false"]
  MaxDrainSeconds:
    Type: String
    Description: A drain's deadline. The group tag offramp/max-drain-seconds overrides it.
    Default: "1800"
    AllowedPattern: '^[1-9]\d{0,8}$'
    ConstraintDescription: must be a whole number from 1
  NlbSettleSeconds:
    Type: String
    Description: The least wait after leaving a target group whose protocol is not HTTP or HTTPS.
    Default: "120"
    AllowedPattern: '^\d{1,9}$'
    ConstraintDescription: must be a whole number
  StopDelaySeconds:
    Type: String
    Description: How long a pod that is an ip target must go on serving once it is told to stop. Behind an NLB, NlbSettleSeconds.
    Default: "15"
    AllowedPattern: '^\d{1,9}$'
    ConstraintDescription: must be a whole number
  LastTargetWaitSeconds:
    Type: String
    Description: The longest hold for a replacement when a group would lose its last healthy target.
    Default: "300"
    AllowedPattern: '^\d{1,9}$'
    ConstraintDescription: must be a whole number
  ExcludeCordoned:
    Type: String
    Description: Take cordoned Nodes out of load balancers, unless half the cluster or more is cordoned.
    Default: "false"
    AllowedValues: ["true", "false"]
  ApiSharePercent:
    Type: String
    Description: Our share of AWS's default API rate limits. Above 100 for raised quotas.
    Default: "50"
    AllowedPattern: '^[1-9]\d{0,8}$'
    ConstraintDescription: must be a whole number from 1
  SweepGraceSeconds:
    Type: String
    Description: How long an orphaned ENI stays marked before it is deleted.
    Default: "600"
    AllowedPattern: '^\d{1,9}$'
    ConstraintDescription: must be a whole number
  SweepKinds:
    Type: String
    Description: The kinds of ENI that sweep may delete.
    Default: cni,trunk,branch,cilium
    AllowedPattern: '^(cni|trunk|branch|primary|cilium)(, ?(cni|trunk|branch|primary|cilium))*$'
    ConstraintDescription: must be a comma-separated list of cni, trunk, branch, primary and cilium
  SweepMaxDeletes:
    Type: String
    Description: The most ENIs that one run deletes.
    Default: "200"
    AllowedPattern: '^\d{1,9}$'
    ConstraintDescription: must be a whole number
  SubnetIds:
    Type: String
    Description: For a private or address-restricted cluster endpoint, the subnets for all functions but sweep.
    Default: ""
    AllowedPattern: '^(subnet-[0-9a-f]+(,subnet-[0-9a-f]+)*)?$'
    ConstraintDescription: must be subnet ids separated by commas, or empty
  SecurityGroupIds:
    Type: String
    Description: With SubnetIds, security groups that may reach the cluster endpoint on port 443.
    Default: ""
    AllowedPattern: '^(sg-[0-9a-f]+(,sg-[0-9a-f]+)*)?$'
    ConstraintDescription: must be security group ids separated by commas, or empty
  CreateAccessEntries:
    Type: String
    Description: Set to false if the cluster's authentication mode is CONFIG_MAP, and add the output AwsAuthMapRoles to aws-auth.
    Default: "true"
    AllowedValues: ["true", "false"]
  VpcOwnerAccountId:
    Type: String
    Description: For a VPC that another account shares with this one, that account.
    Default: ""
    AllowedPattern: '^(\d{12})?$'
    ConstraintDescription: must be an account id, or empty
  Architecture:
    Type: String
    Description: Pass the same value to sam build. Only x86_64 is tested.
    Default: x86_64
    AllowedValues: [x86_64, arm64]
  LogRetentionDays:
    Type: Number
    Description: How long logs are kept.
    Default: 30
    AllowedValues: [1, 3, 7, 14, 30, 60, 90, 180, 365]
  ReapReservedConcurrency:
    Type: String
    Description: The most reap invocations at once. Pass none in an account too small to reserve any.
    Default: "5"
    AllowedPattern: '^([1-9]\d{0,3}|none)?$'
    ConstraintDescription: must be a whole number from 1 to 9999, none or empty
  AlarmTopicArn:
    Type: String
    Description: An SNS topic of your own for the alarms. Leave it empty, and the stack makes one.
    Default: ""
    AllowedPattern: '^(arn:[a-z-]+:sns:[a-z0-9-]+:\d{12}:[\w-]{1,256})?$'
    ConstraintDescription: must be the ARN of a standard SNS topic, or empty
  NotifyOnOk:
    Type: String
    Description: Also tell the topic when an alarm clears.
    Default: "false"
    AllowedValues: ["true", "false"]
  PermissionsBoundaryArn:
    Type: String
    Description: A permissions boundary for each of the stack's roles.
    Default: ""
    AllowedPattern: '^(arn:[a-z-]+:iam::(\d{12}|aws):policy/\S+)?$'
    ConstraintDescription: must be the ARN of an IAM policy, or empty

Rules:
  SubnetsNeedSecurityGroups:
    RuleCondition: !Not [!Equals [!Ref SubnetIds, ""]]
    Assertions:
      - Assert: !Not [!Equals [!Ref SecurityGroupIds, ""]]
        AssertDescription: SubnetIds needs SecurityGroupIds.
  GateNeedsTokenAndCluster:
    RuleCondition: !Not [!Equals [!Ref GateMode, "off"]]
    Assertions:
      - Assert: !Not [!Equals [!Ref GateToken, ""]]
        AssertDescription: GateMode needs GateToken.
      - Assert: !Not [!Equals [!Ref ClusterName, ""]]
        AssertDescription: GateMode needs ClusterName.
  GateNeedsFunctionUrls:
    RuleCondition: !Not [!Equals [!Ref GateMode, "off"]]
    Assertions:
      - Assert:
          Fn::Not:
            - Fn::Contains:
                - [ap-east-2, ap-south-2, ap-southeast-4, ap-southeast-5, ap-southeast-6, ap-southeast-7, ca-west-1,
                  cn-northwest-1, eu-central-2, il-central-1, me-central-1, mx-central-1, us-gov-east-1, us-gov-west-1]
                - !Ref AWS::Region
        AssertDescription: The gate needs a Lambda function URL, and this region has none. Set GateMode=off.

Conditions:
  HasCluster: !Not [!Equals [!Ref ClusterName, ""]]
  HasAccessEntries: !And [!Condition HasCluster, !Equals [!Ref CreateAccessEntries, "true"]]
  InVpc: !And [!Not [!Equals [!Ref SubnetIds, ""]], !Not [!Equals [!Ref SecurityGroupIds, ""]]]
  SharedVpc: !Not [!Equals [!Ref VpcOwnerAccountId, ""]]
  InstallsHooks: !Equals [!Ref InstallHooks, "true"]
  DrainOn: !Not [!Equals [!Ref DrainMode, "off"]]
  DrainActs: !Equals [!Ref DrainMode, act]
  SweepOn: !Not [!Equals [!Ref SweepMode, "off"]]
  ReapOn: !And [!Condition HasCluster, !Not [!Equals [!Ref ReapMode, "off"]]]
  ReapActs: !And
    - !Condition ReapOn
    - !Or [!Equals [!Ref ReapMode, act], !And [!Equals [!Ref ReapMode, auto], !Condition DrainActs]]
  AuditOn: !Not [!Equals [!Ref AuditMode, "off"]]
  GateOn: !Not [!Equals [!Ref GateMode, "off"]]
  # The rule GateNeedsFunctionUrls again, for cfn-lint, which reads no rules. An Or takes ten at most.
  GateHasUrl: !And
    - !Condition GateOn
    - !Not
      - !Or
        - !Equals [!Ref AWS::Region, ap-east-2]
        - !Equals [!Ref AWS::Region, ap-south-2]
        - !Equals [!Ref AWS::Region, ap-southeast-4]
        - !Equals [!Ref AWS::Region, ap-southeast-5]
        - !Equals [!Ref AWS::Region, ap-southeast-6]
        - !Equals [!Ref AWS::Region, ap-southeast-7]
        - !Equals [!Ref AWS::Region, ca-west-1]
    - !Not
      - !Or
        - !Equals [!Ref AWS::Region, cn-northwest-1]
        - !Equals [!Ref AWS::Region, eu-central-2]
        - !Equals [!Ref AWS::Region, il-central-1]
        - !Equals [!Ref AWS::Region, me-central-1]
        - !Equals [!Ref AWS::Region, mx-central-1]
        - !Equals [!Ref AWS::Region, us-gov-east-1]
        - !Equals [!Ref AWS::Region, us-gov-west-1]
  GateIsBounded: !Not [!Or [!Equals [!Ref GateReservedConcurrency, ""], !Equals [!Ref GateReservedConcurrency, none]]]
  GateHasAccessEntry: !And [!Condition GateOn, !Condition HasAccessEntries]
  GateWakesDrain: !And [!Condition GateOn, !Condition DrainOn]
  NeedsAwsAuth: !And [!Condition HasCluster, !Equals [!Ref CreateAccessEntries, "false"]]
  ReapIsBounded: !And
    - !Condition ReapOn
    - !Not [!Or [!Equals [!Ref ReapReservedConcurrency, ""], !Equals [!Ref ReapReservedConcurrency, none]]]
  MakesTopic: !Equals [!Ref AlarmTopicArn, ""]
  NotifiesOnOk: !Equals [!Ref NotifyOnOk, "true"]
  HasBoundary: !Not [!Equals [!Ref PermissionsBoundaryArn, ""]]

Globals:
  Function:
    Runtime: provided.al2023
    Handler: bootstrap
    Architectures: [!Ref Architecture]
    Environment:
      Variables:
        OFFRAMP_VPC_ID: !Ref VpcId
        OFFRAMP_CLUSTER_NAME: !Ref ClusterName
        OFFRAMP_API_SHARE_PERCENT: !Ref ApiSharePercent

Resources:
  Table:
    Type: AWS::DynamoDB::Table
    # It holds only drains under way and 30 days of history.
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      TableName: !Ref AWS::StackName
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - {AttributeName: pk, AttributeType: S}
        - {AttributeName: sk, AttributeType: S}
      KeySchema:
        - {AttributeName: pk, KeyType: HASH}
        - {AttributeName: sk, KeyType: RANGE}
      TimeToLiveSpecification: {AttributeName: expires, Enabled: true}
      StreamSpecification: {StreamViewType: NEW_IMAGE}

  # Lost events only. A scheduled run that fails is not one, since the next run does its work.
  DeadLetters:
    Type: AWS::SQS::Queue
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      MessageRetentionPeriod: 1209600
      SqsManagedSseEnabled: true

  DeadLettersPolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref DeadLetters]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: events.amazonaws.com}
            Action: sqs:SendMessage
            Resource: !GetAtt DeadLetters.Arn
            Condition:
              ArnLike:
                aws:SourceArn: !Sub arn:${AWS::Partition}:events:${AWS::Region}:${AWS::AccountId}:rule/*

  # What Lambda itself needs to put a function into subnets. The function's code would inherit it.
  VpcAccess:
    Type: AWS::IAM::ManagedPolicy
    Condition: InVpc
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action:
              - ec2:AssignPrivateIpAddresses
              - ec2:CreateNetworkInterface
              - ec2:DeleteNetworkInterface
              - ec2:DescribeNetworkInterfaces
              - ec2:DescribeSubnets
              - ec2:UnassignPrivateIpAddresses
            Resource: "*"
          - Effect: Deny
            Action:
              - ec2:AssignPrivateIpAddresses
              - ec2:CreateNetworkInterface
              - ec2:DeleteNetworkInterface
              - ec2:UnassignPrivateIpAddresses
            Resource: "*"
            Condition:
              ArnLike:
                lambda:SourceFunctionArn: !Sub arn:${AWS::Partition}:lambda:${AWS::Region}:${AWS::AccountId}:function:${AWS::StackName}-*

  DrainFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: offramp-drain}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-drain
      CodeUri: .
      Role: !GetAtt DrainRole.Arn
      MemorySize: 1024
      Timeout: 900
      LoggingConfig: {LogGroup: !Ref DrainLogs}
      EventInvokeConfig:
        DestinationConfig:
          OnFailure: {Type: SQS, Destination: !GetAtt DeadLetters.Arn}
      VpcConfig: !If
        - InVpc
        - SubnetIds: !Split [",", !Ref SubnetIds]
          SecurityGroupIds: !Split [",", !Ref SecurityGroupIds]
        - !Ref AWS::NoValue
      Environment:
        Variables:
          OFFRAMP_MODE: !If [DrainOn, !Ref DrainMode, observe]
          OFFRAMP_TABLE: !Ref Table
          OFFRAMP_HOOK_NAME: !Ref AWS::StackName
          OFFRAMP_INSTALL_HOOKS: !Ref InstallHooks
          OFFRAMP_MAX_DRAIN_SECONDS: !Ref MaxDrainSeconds
          OFFRAMP_NLB_SETTLE_SECONDS: !Ref NlbSettleSeconds
          OFFRAMP_STOP_DELAY_SECONDS: !Ref StopDelaySeconds
          OFFRAMP_LAST_TARGET_WAIT_SECONDS: !Ref LastTargetWaitSeconds
          OFFRAMP_EXCLUDE_CORDONED: !Ref ExcludeCordoned
          OFFRAMP_GATE_MODE: !Ref GateMode
          OFFRAMP_GATE_MAX_HOLD_SECONDS: !Ref GateMaxHoldSeconds
          OFFRAMP_GATE_AUTOSCALER_HOLD_SECONDS: !Ref GateAutoscalerHoldSeconds
          # Drain stores the other functions' modes and sweep's limits, for the command.
          OFFRAMP_SWEEP_GRACE_SECONDS: !Ref SweepGraceSeconds
          OFFRAMP_SWEEP_KINDS: !Ref SweepKinds
          OFFRAMP_SWEEP_MAX_DELETES: !Ref SweepMaxDeletes
          OFFRAMP_SWEEP_MODE: !Ref SweepMode
          OFFRAMP_REAP_MODE: !If [ReapActs, act, !If [ReapOn, observe, "off"]]
          OFFRAMP_AUDIT_MODE: !Ref AuditMode
      Events:
        Terminate:
          Type: EventBridgeRule
          Properties:
            State: !If [DrainOn, ENABLED, DISABLED]
            DeadLetterConfig: {Arn: !GetAtt DeadLetters.Arn}
            Pattern:
              source: [aws.autoscaling]
              detail-type: [EC2 Instance-terminate Lifecycle Action]
              detail:
                LifecycleHookName: [!Ref AWS::StackName]
        Spot:
          Type: EventBridgeRule
          Properties:
            State: !If [DrainOn, ENABLED, DISABLED]
            DeadLetterConfig: {Arn: !GetAtt DeadLetters.Arn}
            Pattern:
              source: [aws.ec2]
              detail-type:
                - EC2 Spot Instance Interruption Warning
                - EC2 Capacity Reservation Instance Interruption Warning

  # Lambda sets retries and a failure destination by alias, so the schedule calls an alias that has neither.
  DrainScheduleAlias:
    Type: AWS::Lambda::Alias
    Properties:
      FunctionName: !Ref DrainFunction
      FunctionVersion: $LATEST
      Name: schedule

  DrainScheduleInvokeConfig:
    Type: AWS::Lambda::EventInvokeConfig
    DependsOn: [DrainScheduleAlias, DrainFunctionEventInvokeConfig]
    Properties:
      FunctionName: !Ref DrainFunction
      Qualifier: schedule
      MaximumRetryAttempts: 0
      MaximumEventAgeInSeconds: 60

  DrainFunctionSchedule:
    Type: AWS::Events::Rule
    DependsOn: DrainScheduleInvokeConfig
    Properties:
      State: !If [DrainOn, ENABLED, DISABLED]
      ScheduleExpression: rate(1 minute)
      Targets: [{Id: DrainFunctionScheduleLambdaTarget, Arn: !Ref DrainScheduleAlias}]

  DrainFunctionSchedulePermission:
    Type: AWS::Lambda::Permission
    Properties:
      FunctionName: !Ref DrainScheduleAlias
      Action: lambda:InvokeFunction
      Principal: events.amazonaws.com
      SourceArn: !GetAtt DrainFunctionSchedule.Arn

  # A new hold wakes drain. The stream delivers one batch at a time, so a retry would delay every later hold.
  DrainHoldStream:
    Type: AWS::Lambda::EventSourceMapping
    Condition: GateWakesDrain
    Properties:
      FunctionName: !Ref DrainFunction
      EventSourceArn: !GetAtt Table.StreamArn
      # Changing this fails a stack's update. TRIM_HORIZON would only bring holds that have lapsed by then.
      StartingPosition: LATEST
      MaximumRetryAttempts: 0
      # By then the hold has lapsed, or a scheduled run has found it.
      MaximumRecordAgeInSeconds: 60
      FilterCriteria:
        Filters:
          - Pattern: >-
              {"eventName": ["INSERT", "MODIFY"],
              "dynamodb": {"Keys": {"pk": {"S": ["hold"]}}, "NewImage": {"state": {"S": ["new"]}}}}

  DrainLogs:
    Type: AWS::Logs::LogGroup
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-drain
      RetentionInDays: !Ref LogRetentionDays

  DrainRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      PermissionsBoundary: !If [HasBoundary, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      ManagedPolicyArns: !If [InVpc, [!Ref VpcAccess], !Ref AWS::NoValue]
      Policies:
        - PolicyName: runtime
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: [logs:CreateLogStream, logs:PutLogEvents], Resource: !GetAtt DrainLogs.Arn}
              - Effect: Allow
                Action: [dynamodb:DescribeStream, dynamodb:GetRecords, dynamodb:GetShardIterator]
                Resource: !GetAtt Table.StreamArn
              - {Effect: Allow, Action: [dynamodb:ListStreams], Resource: "*"}
              - {Effect: Allow, Action: [sqs:SendMessage], Resource: !GetAtt DeadLetters.Arn}
        - PolicyName: calls
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - autoscaling:DescribeAutoScalingGroups
                  - autoscaling:DescribeAutoScalingInstances
                  - autoscaling:DescribeLifecycleHooks
                  - ec2:DescribeInstances
                  - ec2:DescribeNetworkInterfaces
                  - ec2:DescribeVpcs
                  - elasticloadbalancing:DescribeInstanceHealth
                  - elasticloadbalancing:DescribeLoadBalancerAttributes
                  - elasticloadbalancing:DescribeLoadBalancers
                  - elasticloadbalancing:DescribeTags
                  - elasticloadbalancing:DescribeTargetGroupAttributes
                  - elasticloadbalancing:DescribeTargetGroups
                  - elasticloadbalancing:DescribeTargetHealth
                Resource: "*"
              - Effect: Allow
                Action:
                  - elasticloadbalancing:DeregisterTargets
                Resource: !Sub arn:${AWS::Partition}:elasticloadbalancing:${AWS::Region}:${AWS::AccountId}:targetgroup/*
              - Effect: Allow
                Action:
                  - elasticloadbalancing:DeregisterInstancesFromLoadBalancer
                Resource: !Sub arn:${AWS::Partition}:elasticloadbalancing:${AWS::Region}:${AWS::AccountId}:loadbalancer/*
              - Effect: Allow
                Action:
                  - autoscaling:CompleteLifecycleAction
                  - autoscaling:RecordLifecycleActionHeartbeat
                Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/*
              - Effect: Allow
                Action:
                  - dynamodb:DeleteItem
                  - dynamodb:GetItem
                  - dynamodb:PutItem
                  - dynamodb:Query
                Resource: !GetAtt Table.Arn
              - !If
                - InstallsHooks
                - Effect: Allow
                  Action:
                    - autoscaling:PutLifecycleHook
                  Resource: !Sub arn:${AWS::Partition}:autoscaling:${AWS::Region}:${AWS::AccountId}:autoScalingGroup:*:autoScalingGroupName/*
                - !Ref AWS::NoValue
              - !If
                - HasCluster
                - Effect: Allow
                  Action:
                    - eks:DescribeCluster
                  Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${ClusterName}
                - !Ref AWS::NoValue

  DrainAccessEntry:
    Type: AWS::EKS::AccessEntry
    Condition: HasAccessEntries
    Properties:
      ClusterName: !Ref ClusterName
      PrincipalArn: !GetAtt DrainRole.Arn
      KubernetesGroups: [offramp-drain]

  SweepFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: offramp-sweep}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-sweep
      CodeUri: .
      Role: !GetAtt SweepRole.Arn
      MemorySize: 256
      Timeout: 280
      LoggingConfig: {LogGroup: !Ref SweepLogs}
      # The next run is the retry.
      EventInvokeConfig: {MaximumRetryAttempts: 0}
      Environment:
        Variables:
          OFFRAMP_MODE: !If [SweepOn, !Ref SweepMode, observe]
          OFFRAMP_SWEEP_GRACE_SECONDS: !Ref SweepGraceSeconds
          OFFRAMP_SWEEP_KINDS: !Ref SweepKinds
          OFFRAMP_SWEEP_MAX_DELETES: !Ref SweepMaxDeletes
      Events:
        Schedule:
          Type: Schedule
          Properties:
            State: !If [SweepOn, ENABLED, DISABLED]
            Schedule: rate(5 minutes)

  SweepLogs:
    Type: AWS::Logs::LogGroup
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-sweep
      RetentionInDays: !Ref LogRetentionDays

  SweepRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      PermissionsBoundary: !If [HasBoundary, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      Policies:
        - PolicyName: runtime
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: [logs:CreateLogStream, logs:PutLogEvents], Resource: !GetAtt SweepLogs.Arn}
        - PolicyName: calls
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - ec2:DescribeInstances
                  - ec2:DescribeNetworkInterfaces
                  - ec2:DescribeVpcs
                Resource: "*"
              - Effect: Allow
                Action:
                  - ec2:CreateTags
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
                Condition:
                  ArnEquals:
                    ec2:Vpc: !Sub
                      - arn:${AWS::Partition}:ec2:${AWS::Region}:${Owner}:vpc/${VpcId}
                      - Owner: !If [SharedVpc, !Ref VpcOwnerAccountId, !Ref AWS::AccountId]
                  ForAllValues:StringEquals:
                    aws:TagKeys: [offramp/orphaned-since]
                  "Null":
                    aws:TagKeys: "false"
              # DeleteTags has no ec2:Vpc key, and with no tag named it would erase them all.
              - Effect: Allow
                Action:
                  - ec2:DeleteTags
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
                Condition:
                  ForAllValues:StringEquals:
                    aws:TagKeys: [offramp/orphaned-since]
                  "Null":
                    aws:TagKeys: "false"
              - Effect: Allow
                Action:
                  - ec2:DeleteNetworkInterface
                Resource: !Sub arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
                Condition:
                  ArnEquals:
                    ec2:Vpc: !Sub
                      - arn:${AWS::Partition}:ec2:${AWS::Region}:${Owner}:vpc/${VpcId}
                      - Owner: !If [SharedVpc, !Ref VpcOwnerAccountId, !Ref AWS::AccountId]
                  "Null":
                    aws:ResourceTag/offramp/orphaned-since: "false"
              # A tag that exempts an ENI holds even if it is added after sweep has read the ENI.
              - Effect: Deny
                Action:
                  - ec2:DeleteNetworkInterface
                Resource: "*"
                Condition:
                  "Null":
                    aws:ResourceTag/offramp/keep: "false"
              - Effect: Deny
                Action:
                  - ec2:DeleteNetworkInterface
                Resource: "*"
                Condition:
                  "Null":
                    aws:ResourceTag/node.k8s.amazonaws.com/no_manage: "false"

  ReapFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: offramp-reap}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-reap
      CodeUri: .
      Role: !GetAtt ReapRole.Arn
      # For the CPU that comes with it: reap parses every Node and pod of the cluster.
      MemorySize: 1024
      Timeout: 240
      # Every termination in the region invokes reap. Lambda queues the events that exceed this.
      ReservedConcurrentExecutions: !If [ReapIsBounded, !Ref ReapReservedConcurrency, !Ref AWS::NoValue]
      LoggingConfig: {LogGroup: !Ref ReapLogs}
      EventInvokeConfig:
        DestinationConfig:
          OnFailure: {Type: SQS, Destination: !GetAtt DeadLetters.Arn}
      VpcConfig: !If
        - InVpc
        - SubnetIds: !Split [",", !Ref SubnetIds]
          SecurityGroupIds: !Split [",", !Ref SecurityGroupIds]
        - !Ref AWS::NoValue
      Environment:
        Variables:
          OFFRAMP_MODE: !If [ReapActs, act, observe]
      Events:
        StateChange:
          Type: EventBridgeRule
          Properties:
            State: !If [ReapOn, ENABLED, DISABLED]
            DeadLetterConfig: {Arn: !GetAtt DeadLetters.Arn}
            Pattern:
              source: [aws.ec2]
              detail-type: [EC2 Instance State-change Notification]
              detail:
                state: [shutting-down, terminated]

  ReapScheduleAlias:
    Type: AWS::Lambda::Alias
    Properties:
      FunctionName: !Ref ReapFunction
      FunctionVersion: $LATEST
      Name: schedule

  ReapScheduleInvokeConfig:
    Type: AWS::Lambda::EventInvokeConfig
    DependsOn: [ReapScheduleAlias, ReapFunctionEventInvokeConfig]
    Properties:
      FunctionName: !Ref ReapFunction
      Qualifier: schedule
      MaximumRetryAttempts: 0
      MaximumEventAgeInSeconds: 300

  ReapFunctionSchedule:
    Type: AWS::Events::Rule
    DependsOn: ReapScheduleInvokeConfig
    Properties:
      State: !If [ReapOn, ENABLED, DISABLED]
      ScheduleExpression: rate(5 minutes)
      Targets: [{Id: ReapFunctionScheduleLambdaTarget, Arn: !Ref ReapScheduleAlias}]

  ReapFunctionSchedulePermission:
    Type: AWS::Lambda::Permission
    Properties:
      FunctionName: !Ref ReapScheduleAlias
      Action: lambda:InvokeFunction
      Principal: events.amazonaws.com
      SourceArn: !GetAtt ReapFunctionSchedule.Arn

  ReapLogs:
    Type: AWS::Logs::LogGroup
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-reap
      RetentionInDays: !Ref LogRetentionDays

  ReapRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      PermissionsBoundary: !If [HasBoundary, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      ManagedPolicyArns: !If [InVpc, [!Ref VpcAccess], !Ref AWS::NoValue]
      Policies:
        - PolicyName: runtime
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: [logs:CreateLogStream, logs:PutLogEvents], Resource: !GetAtt ReapLogs.Arn}
              - {Effect: Allow, Action: [sqs:SendMessage], Resource: !GetAtt DeadLetters.Arn}
        - PolicyName: calls
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - ec2:DescribeInstances
                Resource: "*"
              - !If
                - HasCluster
                - Effect: Allow
                  Action:
                    - eks:DescribeCluster
                  Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${ClusterName}
                - !Ref AWS::NoValue

  ReapAccessEntry:
    Type: AWS::EKS::AccessEntry
    Condition: HasAccessEntries
    Properties:
      ClusterName: !Ref ClusterName
      PrincipalArn: !GetAtt ReapRole.Arn
      KubernetesGroups: [offramp-reap]

  AuditFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: offramp-audit}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-audit
      CodeUri: .
      Role: !GetAtt AuditRole.Arn
      MemorySize: 512
      Timeout: 600
      LoggingConfig: {LogGroup: !Ref AuditLogs}
      # The next run is the retry.
      EventInvokeConfig: {MaximumRetryAttempts: 0}
      VpcConfig: !If
        - InVpc
        - SubnetIds: !Split [",", !Ref SubnetIds]
          SecurityGroupIds: !Split [",", !Ref SecurityGroupIds]
        - !Ref AWS::NoValue
      Environment:
        Variables:
          OFFRAMP_MODE: !If [AuditOn, !Ref AuditMode, observe]
          OFFRAMP_HOOK_NAME: !Ref AWS::StackName
      Events:
        Schedule:
          Type: Schedule
          Properties:
            State: !If [AuditOn, ENABLED, DISABLED]
            Schedule: rate(15 minutes)

  AuditLogs:
    Type: AWS::Logs::LogGroup
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-audit
      RetentionInDays: !Ref LogRetentionDays

  AuditRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      PermissionsBoundary: !If [HasBoundary, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      ManagedPolicyArns: !If [InVpc, [!Ref VpcAccess], !Ref AWS::NoValue]
      Policies:
        - PolicyName: runtime
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: [logs:CreateLogStream, logs:PutLogEvents], Resource: !GetAtt AuditLogs.Arn}
        - PolicyName: calls
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - autoscaling:DescribeLifecycleHooks
                  - ec2:DescribeInstanceTypes
                  - ec2:DescribeInstances
                  - ec2:DescribeLaunchTemplates
                  - ec2:DescribeNetworkInterfaces
                  - ec2:DescribeSubnets
                  - ec2:DescribeVpcs
                  - ec2:GetSubnetCidrReservations
                Resource: "*"
              - !If
                - HasCluster
                - Effect: Allow
                  Action:
                    - eks:DescribeCluster
                  Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${ClusterName}
                - !Ref AWS::NoValue

  AuditAccessEntry:
    Type: AWS::EKS::AccessEntry
    Condition: HasAccessEntries
    Properties:
      ClusterName: !Ref ClusterName
      PrincipalArn: !GetAtt AuditRole.Arn
      KubernetesGroups: [offramp-audit]

  GateFunction:
    Type: AWS::Serverless::Function
    Condition: GateOn
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: {Binary: offramp-gate}
    Properties:
      FunctionName: !Sub ${AWS::StackName}-gate
      CodeUri: .
      Role: !GetAtt GateRole.Arn
      # For the CPU that comes with it: the API server waits five seconds, a cold start included.
      MemorySize: 1024
      Timeout: 10
      # Anyone can call the URL, and no flood may take drain's concurrency.
      ReservedConcurrentExecutions: !If [GateIsBounded, !Ref GateReservedConcurrency, !Ref AWS::NoValue]
      LoggingConfig: {LogGroup: !Ref GateLogs}
      VpcConfig: !If
        - InVpc
        - SubnetIds: !Split [",", !Ref SubnetIds]
          SecurityGroupIds: !Split [",", !Ref SecurityGroupIds]
        - !Ref AWS::NoValue
      Environment:
        Variables:
          # A hold is of no use unless drain takes the node out meanwhile.
          OFFRAMP_MODE: !If [DrainActs, !Ref GateMode, observe]
          OFFRAMP_TABLE: !Ref Table
          OFFRAMP_GATE_TOKEN: !Ref GateToken
          OFFRAMP_GATE_PREVIOUS_TOKEN: !Ref GatePreviousToken
          OFFRAMP_GATE_MAX_HOLD_SECONDS: !Ref GateMaxHoldSeconds
          OFFRAMP_GATE_AUTOSCALER_HOLD_SECONDS: !Ref GateAutoscalerHoldSeconds

  # The API server cannot sign a request for AWS, so the URL is public and its path is the secret.
  GateFunctionUrl:
    Type: AWS::Lambda::Url
    Condition: GateHasUrl
    Properties:
      TargetFunctionArn: !GetAtt GateFunction.Arn
      AuthType: NONE

  GateUrlPermission:
    Type: AWS::Lambda::Permission
    Condition: GateOn
    Properties:
      FunctionName: !Ref GateFunction
      Action: lambda:InvokeFunctionUrl
      Principal: "*"
      FunctionUrlAuthType: NONE

  GateInvokePermission:
    Type: AWS::Lambda::Permission
    Condition: GateOn
    Properties:
      FunctionName: !Ref GateFunction
      Action: lambda:InvokeFunction
      Principal: "*"
      InvokedViaFunctionUrl: true

  # Not conditional, so that turning the gate off in an incident keeps its log.
  GateLogs:
    Type: AWS::Logs::LogGroup
    DeletionPolicy: Delete
    UpdateReplacePolicy: Delete
    Properties:
      LogGroupName: !Sub /aws/lambda/${AWS::StackName}-gate
      RetentionInDays: !Ref LogRetentionDays

  GateRole:
    Type: AWS::IAM::Role
    Condition: GateOn
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: lambda.amazonaws.com}, Action: sts:AssumeRole}
      PermissionsBoundary: !If [HasBoundary, !Ref PermissionsBoundaryArn, !Ref AWS::NoValue]
      ManagedPolicyArns: !If [InVpc, [!Ref VpcAccess], !Ref AWS::NoValue]
      Policies:
        - PolicyName: runtime
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: [logs:CreateLogStream, logs:PutLogEvents], Resource: !GetAtt GateLogs.Arn}
        - PolicyName: calls
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - dynamodb:GetItem
                  - dynamodb:Query
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringEquals:
                    dynamodb:LeadingKeys: [hold, notice]
                  "Null":
                    dynamodb:LeadingKeys: "false"
              # It faces the internet, so it cannot write a notice, on which drain would evict pods.
              - Effect: Allow
                Action:
                  - dynamodb:PutItem
                Resource: !GetAtt Table.Arn
                Condition:
                  ForAllValues:StringEquals:
                    dynamodb:LeadingKeys: [hold, observation]
                  "Null":
                    dynamodb:LeadingKeys: "false"
              - Effect: Allow
                Action:
                  - eks:DescribeCluster
                Resource: !Sub arn:${AWS::Partition}:eks:${AWS::Region}:${AWS::AccountId}:cluster/${ClusterName}

  GateAccessEntry:
    Type: AWS::EKS::AccessEntry
    Condition: GateHasAccessEntry
    Properties:
      ClusterName: !Ref ClusterName
      PrincipalArn: !GetAtt GateRole.Arn
      KubernetesGroups: [offramp-gate]

  Alarms:
    Type: AWS::SNS::Topic
    Condition: MakesTopic

  SlowDrainAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-slow-drain
      AlarmDescription: !Sub >-
        A drain has used half its time. Run `offramp status --stack ${AWS::StackName} --region ${AWS::Region}` to see
        what it waits for.
      Namespace: Offramp
      MetricName: DrainsPastHalfDeadline
      Dimensions: [{Name: Function, Value: !Ref DrainFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  ForcedDrainAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-forced-drain
      AlarmDescription: !Sub >-
        A drain ended as forced, so requests or pods may have been cut. It met its deadline (deadline), deleted a pod
        against a refusal (overridden), could not change its Node (node_refused), or found that the stack names the
        wrong VPC or cluster (wrong_setup). To see which, run
        `offramp status --outcome forced --stack ${AWS::StackName} --region ${AWS::Region}`.
      Namespace: Offramp
      MetricName: DrainsForced
      Dimensions: [{Name: Function, Value: !Ref DrainFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  TrafficAtRiskAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-traffic-at-risk
      AlarmDescription: !Sub >-
        A node left in a way that may have lost requests. To see which, run
        `offramp status --outcome interrupted,forced --stack ${AWS::StackName} --region ${AWS::Region}`. For the fix, run
        `offramp doctor --stack ${AWS::StackName} --region ${AWS::Region}`.
      Namespace: Offramp
      MetricName: DrainsAtRisk
      Dimensions: [{Name: Function, Value: !Ref DrainFunction}]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  # This alarm, and those on the errors of reap and audit, leave a new stack ten minutes to get its RBAC.
  ClusterUnreachableAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: HasCluster
    Properties:
      AlarmName: !Sub ${AWS::StackName}-cluster-unreachable
      AlarmDescription: !Sub >-
        Drain's reads of the cluster failed in 12 of the last 15 minutes, so a node may leave with its pods on it.
        Run `offramp doctor --stack ${AWS::StackName} --region ${AWS::Region}` for the cause.
      Namespace: Offramp
      MetricName: ClusterUnreachable
      Dimensions: [{Name: Function, Value: !Ref DrainFunction}]
      Statistic: Sum
      Period: 60
      DatapointsToAlarm: 12
      EvaluationPeriods: 15
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  # Drain counts every five minutes, and writes nothing when it could not tell. A new stack has time to get its RBAC.
  UnprotectedAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: DrainActs
    Properties:
      AlarmName: !Sub ${AWS::StackName}-unprotected
      AlarmDescription: !Sub >-
        Nodes that a load balancer sends to have lost our lifecycle hook or the gate's webhook, so they would leave
        undrained. Run `offramp doctor --stack ${AWS::StackName} --region ${AWS::Region}` to see which is missing.
      Namespace: Offramp
      MetricName: UnprotectedNodes
      Dimensions: [{Name: Function, Value: !Ref DrainFunction}]
      Statistic: Maximum
      Period: 300
      DatapointsToAlarm: 4
      EvaluationPeriods: 5
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: ignore
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  UndeliveredEventAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-undelivered-event
      AlarmDescription: >-
        An event was given up on. Read its error in the stack's dead-letter queue, mend the cause, then
        purge the queue.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{Name: QueueName, Value: !GetAtt DeadLetters.QueueName}]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  StuckOrphanAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-stuck-orphan
      AlarmDescription: >-
        For half an hour, EC2 has kept refusing to delete an ENI, or to add or remove our tag on one. Search the
        sweep log for "refused".
      Namespace: Offramp
      MetricName: OrphansStuck
      Dimensions: [{Name: Function, Value: !Ref SweepFunction}]
      Statistic: Maximum
      Period: 600
      EvaluationPeriods: 3
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  LeakedEnisAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: SweepOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-leaked-enis
      AlarmDescription: !Sub >-
        An ENI has outlived its instance, and sweep will not delete it: its kind is off, or it has an Elastic IP. Run
        `offramp sweep --stack ${AWS::StackName} --region ${AWS::Region}`, then delete it or tag it offramp/keep.
      Namespace: Offramp
      MetricName: LeakedEnisKept
      Dimensions: [{Name: Function, Value: !Ref SweepFunction}]
      Statistic: Maximum
      Period: 600
      EvaluationPeriods: 3
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: ignore
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  LowAddressesAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: AuditOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-low-addresses
      AlarmDescription: !Sub >-
        A subnet has under 10% of its addresses free. Run `offramp subnets --stack ${AWS::StackName} --region ${AWS::Region}`,
        and `offramp sweep --stack ${AWS::StackName} --region ${AWS::Region}` for leaks.
      Namespace: Offramp
      MetricName: SubnetsLowOnAddresses
      Dimensions: [{Name: Function, Value: !Ref AuditFunction}]
      Statistic: Maximum
      Period: 900
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: ignore
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  LowPrefixesAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: AuditOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-low-prefixes
      AlarmDescription: !Sub >-
        A subnet has under 10% of its /28 prefixes sure to be free. For what blocks them, run
        `offramp subnets --stack ${AWS::StackName} --region ${AWS::Region}`.
      Namespace: Offramp
      MetricName: SubnetsLowOnPrefixes
      Dimensions: [{Name: Function, Value: !Ref AuditFunction}]
      Statistic: Maximum
      Period: 900
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: ignore
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  OvercommittedAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: AuditOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-overcommitted-node
      AlarmDescription: !Sub >-
        A node advertises more pods than it has addresses for. For the right max-pods, run
        `offramp audit --stack ${AWS::StackName} --region ${AWS::Region}`.
      Namespace: Offramp
      MetricName: OvercommittedNodes
      Dimensions: [{Name: Function, Value: !Ref AuditFunction}]
      Statistic: Maximum
      Period: 900
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: ignore
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  # Lambda dates an error at its invocation's start. So each such alarm looks back over the timeout, two minutes more,
  # and the time between runs, which keeps it on while one run after another fails.
  DrainErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-drain-errors
      AlarmDescription: >-
        An invocation of drain failed or timed out. Search its log for "ERROR" or "timeout".
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref DrainFunction}]
      Statistic: Sum
      Period: 60
      DatapointsToAlarm: 1
      EvaluationPeriods: 18
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  # A period with no run counts as 0 only if an earlier one had a run, or every new stack would begin in alarm.
  # When the last run is too old to be seen, there is no data, and the alarm keeps its state.
  DrainStoppedAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: DrainOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-drain-stopped
      AlarmDescription: >-
        The schedule has not run drain lately. Check that its EventBridge rule is enabled, and the
        function's throttles and start-up log.
      Metrics:
        - Id: runs
          ReturnData: false
          MetricStat:
            Metric: {Namespace: Offramp, MetricName: ScheduledRuns, Dimensions: [{Name: Function, Value: !Ref DrainFunction}]}
            Stat: Sum
            Period: 300
        - {Id: since_first_run, Expression: "IF(FILL(runs, REPEAT) > 0, FILL(runs, 0))"}
      DatapointsToAlarm: 2
      EvaluationPeriods: 4
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: ignore
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  SweepErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-sweep-errors
      AlarmDescription: >-
        An invocation of sweep failed or timed out. Search its log for "ERROR" or "timeout".
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref SweepFunction}]
      Statistic: Sum
      Period: 60
      DatapointsToAlarm: 1
      EvaluationPeriods: 12
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  SweepStoppedAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: SweepOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-sweep-stopped
      AlarmDescription: >-
        The schedule has not run sweep lately. Check that its EventBridge rule is enabled, and the
        function's throttles and start-up log.
      Metrics:
        - Id: runs
          ReturnData: false
          MetricStat:
            Metric: {Namespace: Offramp, MetricName: ScheduledRuns, Dimensions: [{Name: Function, Value: !Ref SweepFunction}]}
            Stat: Sum
            Period: 600
        - {Id: since_first_run, Expression: "IF(FILL(runs, REPEAT) > 0, FILL(runs, 0))"}
      DatapointsToAlarm: 2
      EvaluationPeriods: 4
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: ignore
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  ReapErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-reap-errors
      AlarmDescription: >-
        Reap failed or timed out in four of the last six 5-minute periods. Search its log for "ERROR" or "timeout".
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref ReapFunction}]
      Statistic: Sum
      Period: 300
      DatapointsToAlarm: 4
      EvaluationPeriods: 6
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  ReapStoppedAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: ReapOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-reap-stopped
      AlarmDescription: >-
        The schedule has not run reap lately. Check that its EventBridge rule is enabled, and the function's
        throttles and start-up log.
      Metrics:
        - Id: runs
          ReturnData: false
          MetricStat:
            Metric: {Namespace: Offramp, MetricName: ScheduledRuns, Dimensions: [{Name: Function, Value: !Ref ReapFunction}]}
            Stat: Sum
            Period: 600
        - {Id: since_first_run, Expression: "IF(FILL(runs, REPEAT) > 0, FILL(runs, 0))"}
      DatapointsToAlarm: 2
      EvaluationPeriods: 4
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: ignore
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  AuditErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmName: !Sub ${AWS::StackName}-audit-errors
      AlarmDescription: >-
        Audit failed or timed out in two of the last three 15-minute periods. Search its log for "ERROR" or "timeout".
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref AuditFunction}]
      Statistic: Sum
      Period: 900
      DatapointsToAlarm: 2
      EvaluationPeriods: 3
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  AuditStoppedAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: AuditOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-audit-stopped
      AlarmDescription: >-
        The schedule has not run audit lately. Check that its EventBridge rule is enabled, and the
        function's throttles and start-up log.
      Metrics:
        - Id: runs
          ReturnData: false
          MetricStat:
            Metric: {Namespace: Offramp, MetricName: ScheduledRuns, Dimensions: [{Name: Function, Value: !Ref AuditFunction}]}
            Stat: Sum
            Period: 1800
        - {Id: since_first_run, Expression: "IF(FILL(runs, REPEAT) > 0, FILL(runs, 0))"}
      DatapointsToAlarm: 2
      EvaluationPeriods: 4
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: ignore
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  GateErrorsAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: GateOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-gate-errors
      AlarmDescription: >-
        An invocation of the gate failed or timed out. If it was for an eviction, that went through unheld. Search
        its log for "ERROR" or "timeout".
      Namespace: AWS/Lambda
      MetricName: Errors
      Dimensions: [{Name: FunctionName, Value: !Ref GateFunction}]
      Statistic: Sum
      Period: 60
      DatapointsToAlarm: 1
      EvaluationPeriods: 5
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  GateThrottledAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: GateOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-gate-throttled
      AlarmDescription: >-
        Lambda throttled the gate, so evictions may have gone through unheld. Look for a flood, or raise
        GateReservedConcurrency or, if that is none, the account's concurrency.
      Namespace: AWS/Lambda
      MetricName: Throttles
      Dimensions: [{Name: FunctionName, Value: !Ref GateFunction}]
      Statistic: Sum
      Period: 60
      DatapointsToAlarm: 1
      EvaluationPeriods: 5
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  GateFailuresAlarm:
    Type: AWS::CloudWatch::Alarm
    Condition: GateOn
    Properties:
      AlarmName: !Sub ${AWS::StackName}-gate-failures
      AlarmDescription: >-
        The gate let a request through unjudged: it could not use the cluster or the table, took over 3 s, or got a
        review of over 1 MiB. Search its log for "allowed after a failure".
      Namespace: Offramp
      MetricName: GateFailures
      Dimensions: [{Name: Function, Value: !Ref GateFunction}]
      Statistic: Sum
      Period: 60
      DatapointsToAlarm: 1
      EvaluationPeriods: 5
      ComparisonOperator: GreaterThanOrEqualToThreshold
      Threshold: 1
      TreatMissingData: notBreaching
      AlarmActions: [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]]
      OKActions: !If [NotifiesOnOk, [!If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]], !Ref AWS::NoValue]

  Dashboard:
    Type: AWS::CloudWatch::Dashboard
    Properties:
      # Dashboard names are global.
      DashboardName: !Sub ${AWS::StackName}-${AWS::Region}
      DashboardBody: !Sub |
        {"widgets": [
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Drains by outcome", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
              ["Offramp", "DrainsClean", "Function", "${DrainFunction}"],
              ["Offramp", "DrainsForced", "Function", "${DrainFunction}"],
              ["Offramp", "DrainsInterrupted", "Function", "${DrainFunction}"],
              ["Offramp", "DrainsGone", "Function", "${DrainFunction}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Longest drain", "region": "${AWS::Region}", "stat": "Maximum", "period": 300, "metrics": [
              ["Offramp", "DrainSeconds", "Function", "${DrainFunction}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Drain trouble", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
              ["Offramp", "DrainsAtRisk", "Function", "${DrainFunction}"],
              ["Offramp", "DrainsPastHalfDeadline", "Function", "${DrainFunction}"],
              ["Offramp", "ClusterUnreachable", "Function", "${DrainFunction}"],
              ["Offramp", "UnprotectedNodes", "Function", "${DrainFunction}", {"stat": "Maximum"}],
              ["Offramp", "DrainsAdopted", "Function", "${DrainFunction}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Leaked addresses", "region": "${AWS::Region}", "stat": "Maximum", "period": 300, "metrics": [
              ["Offramp", "AddressesHeld", "Function", "${SweepFunction}"],
              ["Offramp", "AddressesUnowned", "Function", "${SweepFunction}"],
              ["Offramp", "AddressesFreed", "Function", "${SweepFunction}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Orphaned ENIs", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
              ["Offramp", "OrphansDeleted", "Function", "${SweepFunction}"],
              ["Offramp", "LeakedEnisKept", "Function", "${SweepFunction}"],
              ["Offramp", "OrphansStuck", "Function", "${SweepFunction}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Dead nodes", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
              ["Offramp", "NodesDeleted", "Function", "${ReapFunction}"],
              ["Offramp", "PodsDeleted", "Function", "${ReapFunction}"],
              ["Offramp", "AddressConflicts", "Function", "${ReapFunction}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Audit", "region": "${AWS::Region}", "stat": "Maximum", "period": 900, "metrics": [
              ["Offramp", "Findings", "Function", "${AuditFunction}"],
              ["Offramp", "OvercommittedNodes", "Function", "${AuditFunction}"],
              ["Offramp", "SubnetsLowOnAddresses", "Function", "${AuditFunction}"],
              ["Offramp", "SubnetsLowOnPrefixes", "Function", "${AuditFunction}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Function errors", "region": "${AWS::Region}", "stat": "Sum", "period": 300, "metrics": [
              ["AWS/Lambda", "Errors", "FunctionName", "${DrainFunction}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${SweepFunction}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${ReapFunction}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${AuditFunction}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${AWS::StackName}-gate"]]}}
        ]}

Outputs:
  HookName:
    Description: The lifecycle hook to put on each Auto Scaling group.
    Value: !Ref AWS::StackName
  AlarmTopic:
    Description: Subscribe to this topic to hear of alarms.
    Value: !If [MakesTopic, !Ref Alarms, !Ref AlarmTopicArn]
  DeadLetterQueue:
    Description: Events that could not be delivered or handled. Scheduled runs never go here.
    Value: !Ref DeadLetters
  DrainRole:
    Description: For aws-auth, the role to map to the group offramp-drain.
    Value: !GetAtt DrainRole.Arn
  ReapRole:
    Description: For aws-auth, the role to map to the group offramp-reap.
    Value: !GetAtt ReapRole.Arn
  AuditRole:
    Description: For aws-auth, the role to map to the group offramp-audit.
    Value: !GetAtt AuditRole.Arn
  GateUrl:
    Condition: GateHasUrl
    Description: The URL of the gate, without its token.
    Value: !GetAtt GateFunctionUrl.FunctionUrl
  AwsAuthMapRoles:
    Condition: NeedsAwsAuth
    Description: The entries to add to mapRoles in the ConfigMap kube-system/aws-auth.
    Value: !Sub
      - |
        - {rolearn: "${DrainRole.Arn}", username: offramp-drain, groups: [offramp-drain]}
        - {rolearn: "${ReapRole.Arn}", username: offramp-reap, groups: [offramp-reap]}
        - {rolearn: "${AuditRole.Arn}", username: offramp-audit, groups: [offramp-audit]}
        ${Gate}
      - Gate: !If [GateOn, !Sub '- {rolearn: "${GateRole.Arn}", username: offramp-gate, groups: [offramp-gate]}', ""]
