//! The simulated account, and what every call passes on its way in: faults, IAM and rate limits.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc::UnboundedSender};

use super::{
    ACCOUNT, Balancer, EksCluster, Eni, Group, Instance, Metrics, Past, REGION, Release, Request, Subnet,
    dynamodb::Item,
    lambda::Lambda,
    scaling::Wait,
    vpc::{RouteTable, SecurityGroup},
    wire::{Answer, Refusal, Service, text, without},
};
use crate::template;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// For want of a right in the caller's own policies.
    Denied,
    Throttled,
    ServerError,
    /// The call has its effect, and then fails.
    ServerErrorAfter,
    /// No answer ever comes.
    Hang,
    HangAfter,
    Refused(&'static str),
}

/// An answer that only AWS gives. A [`Fault`] can befall any server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Quirk {
    /// By an explicit deny in, say, "a service control policy".
    DeniedBy(&'static str),
    /// The page ends with the same token as every other.
    RepeatsToken,
    /// The answer lacks every XML element of this name.
    Omits(&'static str),
}

#[derive(Debug, Clone)]
pub struct Call {
    pub at: Timestamp,
    pub role: String,
    pub action: String,
    pub error: Option<&'static str>,
}

/// Sees each call first. It may change the world, as a race would, or fail the call.
type Interceptor = Box<dyn FnMut(&mut World, &Request) -> Option<Fault> + Send>;

#[derive(Default)]
pub struct World {
    /// Moving this moves every clock that reads the simulation's.
    pub origin: Timestamp,
    pub now: Timestamp,
    pub instances: BTreeMap<String, Instance>,
    pub enis: BTreeMap<String, Eni>,
    pub subnets: BTreeMap<String, Subnet>,
    pub security_groups: BTreeMap<String, SecurityGroup>,
    pub route_tables: BTreeMap<String, RouteTable>,
    /// The account that shares the VPC with ours.
    pub vpc_owner: Option<&'static str>,
    pub lambda: Lambda,
    pub launch_templates: BTreeMap<String, String>,
    pub groups: BTreeMap<String, Group>,
    pub balancers: BTreeMap<String, Balancer>,
    pub table: BTreeMap<(String, String), Item>,
    /// No stack has been deployed, so there is no table.
    pub has_no_stack: bool,
    /// Takes the records of the table's stream that Lambda's filter lets through.
    pub stream: Option<UnboundedSender<Value>>,
    pub cluster: Option<EksCluster>,
    pub past: Past,
    pub metrics: Metrics,
    /// EC2 starts each listing with an empty page.
    pub empty_pages: bool,
    /// How long `DescribeInstances` goes on showing the state before a change.
    pub read_lag: SignedDuration,
    /// How long an NLB goes on sending new connections to a target that was deregistered.
    pub nlb_lag: SignedDuration,

    pub calls: Vec<Call>,
    pub releases: Vec<Release>,
    pub deleted_enis: Vec<Eni>,
    pub largest_item: usize,
    /// Calls that the simulation does not know, or that the caller's role does not allow.
    pub complaints: Vec<String>,
    /// Events on their way to EventBridge.
    pub outbox: Vec<Value>,
    pub mail: Arc<Notify>,
    /// Wakes those who wait for a load balancer, an instance or the cluster to change.
    pub changed: Arc<Notify>,

    pub(super) waits: Vec<Wait>,
    pub(super) dying: Vec<(Timestamp, String)>,
    pub(super) serial: u32,
    /// By instance, and by address.
    pub(super) zones: HashMap<String, &'static str>,
    interceptors: Vec<Interceptor>,
    quirks: HashMap<&'static str, Quirk>,
    buckets: HashMap<String, (f64, Timestamp)>,
}

impl World {
    pub(super) fn new(origin: Timestamp) -> Self {
        let mut world =
            Self { origin, now: origin, nlb_lag: SignedDuration::from_secs(120), ..Self::default() };
        world.add_subnet("10.0.0.0/16", "us-east-1a");
        world.add_group("workers");
        world
    }

    pub(super) fn advance(&mut self, elapsed: SignedDuration) {
        let now = self.origin + elapsed;
        if now != self.now {
            self.now = now;
            self.time_out_hooks();
            self.finish_shutdowns();
        }
    }

    /// A time, in seconds since the simulation began.
    pub fn seconds(&self, at: Timestamp) -> f64 {
        at.duration_since(self.origin).as_secs_f64()
    }

    pub fn note_change(&self) {
        self.changed.notify_waiters();
    }

    /// When the next instance that is shutting down will have terminated.
    pub fn next_termination(&self) -> Option<f64> {
        self.dying.iter().map(|(at, _)| *at).min().map(|at| self.seconds(at))
    }

    pub(super) fn next_id(&mut self, prefix: &str) -> String {
        self.serial += 1;
        format!("{prefix}-0{:016x}", u64::from(self.serial).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    pub fn intercept(
        &mut self,
        interceptor: impl FnMut(&mut Self, &Request) -> Option<Fault> + Send + 'static,
    ) {
        self.interceptors.push(Box::new(interceptor));
    }

    /// Fails every call of `operation` that mentions `subject`.
    pub fn fail(&mut self, operation: &'static str, subject: &str, fault: Fault) {
        let subject = subject.to_owned();
        self.intercept(move |_, request| {
            (request.operation == operation && request.mentions(&subject)).then_some(fault)
        });
    }

    /// For every call of `operation`.
    pub fn answer_with(&mut self, operation: &'static str, quirk: Quirk) {
        self.quirks.insert(operation, quirk);
    }

    pub fn heal(&mut self) {
        self.quirks.clear();
        self.interceptors.clear();
    }

    /// Calls whose IAM action contains the text.
    pub fn count(&self, action: &str) -> usize {
        self.calls.iter().filter(|call| call.action.contains(action)).count()
    }

    /// Calls that could change anything but drain's table.
    pub fn writes(&self) -> Vec<&str> {
        let reads = |action: &str| {
            ["Describe", ":Get", ":Lookup", "dynamodb:"].iter().any(|word| action.contains(word))
        };
        self.calls.iter().map(|call| call.action.as_str()).filter(|action| !reads(action)).collect()
    }

    pub fn emit(&mut self, source: &str, kind: &str, detail: Value) -> Value {
        let time = format!("{:.0}", self.now);
        let event = json!({"source": source, "detail-type": kind, "time": time, "account": ACCOUNT, "region": REGION, "detail": detail});
        self.outbox.push(event.clone());
        self.mail.notify_one();
        event
    }

    /// `None` if no answer is to come.
    pub(super) fn handle(&mut self, request: &Request) -> Option<(u16, Vec<u8>)> {
        let mut interceptors = std::mem::take(&mut self.interceptors);
        let fault = interceptors.iter_mut().fold(None, |fault, it| fault.or(it(self, request)));
        self.interceptors.extend(interceptors);

        let answer = match fault {
            None | Some(Fault::HangAfter) => match self.quirks.get(request.operation.as_str()).copied() {
                None => self.admit(request),
                Some(Quirk::DeniedBy(policy)) => {
                    Err(denial(request, &format!("with an explicit deny in {policy}")))
                }
                Some(Quirk::RepeatsToken) => self.admit(request).map(|page| request.with_stuck_token(page)),
                Some(Quirk::Omits(element)) => self.admit(request).map(|body| without(element, &body)),
            },
            Some(Fault::ServerErrorAfter) => {
                self.admit(request).and(Err(refusal(Fault::ServerError, request)))
            }
            Some(fault) => Err(refusal(fault, request)),
        };
        let error = answer.as_ref().err().map(|refusal| refusal.code);
        if error == Some("InvalidAction") {
            self.complaints.push(format!("{} is not simulated", request.action));
        }
        self.calls.push(Call {
            at: self.now,
            role: request.role.clone(),
            action: request.action.clone(),
            error,
        });
        (!matches!(fault, Some(Fault::Hang | Fault::HangAfter))).then(|| request.frame(answer))
    }

    fn admit(&mut self, request: &Request) -> Answer {
        // GetCallerIdentity needs no permission.
        if request.service != Service::Sts
            && template::actions(&request.role).is_some_and(|it| !it.contains(&request.action))
        {
            self.complaints.push(format!("the role of {} lacks {}", request.role, request.action));
            return Err(refusal(Fault::Denied, request));
        }
        if !self.within_limits(request.service, &request.operation) {
            return Err(refusal(Fault::Throttled, request));
        }
        match request.service {
            Service::Ec2 => self.ec2(request),
            Service::ElbV2 => self.elb(request),
            Service::Classic => self.classic(request),
            Service::CloudWatch if request.operation == "GetMetricData" => self.get_metric_data(request),
            Service::CloudTrail if request.operation == "LookupEvents" => self.lookup_events(request),
            Service::Scaling if request.operation == "DescribeScalingActivities" => self.activities(request),
            Service::Scaling => self.scaling(request),
            Service::DynamoDb => self.dynamodb(request),
            Service::Lambda => self.lambda(request),
            Service::Eks if request.operation == "DescribeCluster" => self.describe_cluster(request),
            Service::Sts if request.operation == "GetCallerIdentity" => Ok(text("Account", ACCOUNT)
                + &text("Arn", format!("arn:aws:sts::{ACCOUNT}:assumed-role/{}/it", request.role))),
            _ => request.unknown(),
        }
    }

    /// A call to the load balancer API by some other client. Says whether it got through.
    pub fn rival_call(&mut self, operation: &str) -> bool {
        self.within_limits(Service::ElbV2, operation)
    }

    /// AWS's default limits per account and region, as a burst and a refill a second.
    fn within_limits(&mut self, service: Service, operation: &str) -> bool {
        let limits = match (service, operation) {
            (Service::ElbV2 | Service::Classic, _) => {
                let writes = operation
                    .to_lowercase()
                    .contains("register")
                    .then(|| (format!("{service:?} writes"), 20.0, 4.0));
                writes.into_iter().chain([(format!("{service:?}"), 40.0, 10.0)]).collect()
            }
            (Service::Ec2, "DeleteNetworkInterface") => vec![(operation.to_owned(), 100.0, 5.0)],
            (Service::Ec2, "CreateTags" | "DeleteTags") => vec![(operation.to_owned(), 100.0, 10.0)],
            (Service::Ec2, _) => vec![(operation.to_owned(), 100.0, 20.0)],
            // One limit for the whole API. AWS does not publish it, so the figures are an assumption.
            (Service::Scaling, _) => vec![(format!("{service:?}"), 100.0, 20.0)],
            (Service::CloudWatch, _) => vec![(operation.to_owned(), 50.0, 50.0)],
            (Service::CloudTrail, _) => vec![(operation.to_owned(), 2.0, 2.0)],
            _ => Vec::new(),
        };
        let level = |(name, burst, refill): &(String, f64, f64)| match self.buckets.get(name) {
            Some((tokens, at)) => burst.min(tokens + refill * self.now.duration_since(*at).as_secs_f64()),
            None => *burst,
        };
        let levels: Vec<f64> = limits.iter().map(level).collect();
        let allowed = levels.iter().all(|level| *level >= 1.0);
        if allowed {
            self.buckets.extend(
                limits.into_iter().zip(levels).map(|((name, ..), level)| (name, (level - 1.0, self.now))),
            );
        }
        allowed
    }
}

pub(super) fn refusal(fault: Fault, request: &Request) -> Refusal {
    let (status, code) = match (fault, request.service) {
        (Fault::Denied, _) => {
            return denial(
                request,
                &format!("because no identity-based policy allows the {} action", request.action),
            );
        }
        (Fault::Throttled, Service::Ec2) => (503, "RequestLimitExceeded"),
        (Fault::Throttled, Service::DynamoDb | Service::Eks | Service::CloudTrail) => {
            (400, "ThrottlingException")
        }
        (Fault::Throttled, _) => (400, "Throttling"),
        (Fault::Refused(code), _) => (400, code),
        _ => (500, "InternalFailure"),
    };
    Refusal { status, code, message: "simulated".into() }
}

fn denial(Request { role, action, service, .. }: &Request, reason: &str) -> Refusal {
    let mut message = format!(
        "User: arn:aws:sts::{ACCOUNT}:assumed-role/{role}/it is not authorized to perform: {action} {reason}"
    );
    let code = match service {
        Service::Ec2 => {
            message += &format!(". Encoded authorization failure message: {}", "x".repeat(900));
            "UnauthorizedOperation"
        }
        Service::DynamoDb | Service::Eks | Service::Lambda | Service::CloudTrail => "AccessDeniedException",
        _ => "AccessDenied",
    };
    Refusal { status: 403, code, message }
}
