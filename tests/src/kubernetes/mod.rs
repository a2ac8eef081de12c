//! A real Kubernetes control plane on loopback, which the simulated EKS describes and authenticates for.
//!
//! The functions sign in with their own tokens, and hold only what `deploy/rbac.yaml` grants.

pub mod controller;
mod objects;
pub mod paused;
pub mod sample_workloads;
mod stand_ins;

use std::{fs::File, path::Path, sync::Arc};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Child;

pub use self::objects::{
    AUTOSCALERS_TAINT, CLAIMS_DEADLINE, CORDONS_TAINT, DO_NOT_DISRUPT, KARPENTERS_TAINT, has_taint,
    is_excluded, is_kept_out, is_ready, merge, node_object,
};
use crate::{
    process::{command, free_port, repository, tool},
    sim::{CLUSTER, EksCluster, dummy_env},
    stack::{Printed, Stack},
    template, until,
};

const ADMIN_TOKEN: &str = "admin";

struct Servers {
    processes: std::sync::Mutex<Vec<Child>>,
    folder: TempDir,
}

/// The servers stop when the last copy is dropped.
#[derive(Clone)]
pub struct Kubernetes {
    admin: kube::Client,
    stack: Stack,
    servers: Arc<Servers>,
}

/// A certificate authority, and a certificate for 127.0.0.1 with its key, in PEM.
pub fn certificates() -> Result<[String; 3], rcgen::Error> {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    let (authority, key) =
        (CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?, KeyPair::generate()?);
    let certificate = CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &authority)?;
    Ok([authority.pem(), certificate.pem(), key.serialize_pem()])
}

fn kubeconfig(cluster: Value, user: Value) -> String {
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "it",
        "clusters": [{"name": "it", "cluster": cluster}],
        "users": [{"name": "it", "user": user}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
    })
    .to_string()
}

impl Kubernetes {
    /// etcd and the API server, as the stack's cluster.
    pub async fn start(stack: &Stack) -> Self {
        let [etcd, peer, port] = [(); 3].map(|()| free_port());
        let endpoint = format!("https://127.0.0.1:{port}");
        let [authority, certificate, key] = certificates().expect("certificates");
        let signing = KeyPair::generate().expect("a key");
        let audited = json!([{"level": "Request", "users": ["drain", "reap", "audit", "gate"], "omitStages": ["RequestReceived"]}]);
        let folder = TempDir::new().expect("a folder");
        for (name, contents) in [
            ("ca.pem", authority.clone()),
            ("server.pem", certificate),
            ("server.key", key),
            ("signing.key", signing.serialize_pem()),
            ("signing.pub", signing.public_key_pem()),
            ("tokens.csv", format!("{ADMIN_TOKEN},admin,admin,system:masters")),
            (
                "audit.json",
                json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": audited}).to_string(),
            ),
            (
                "webhook.json",
                kubeconfig(json!({"server": format!("{}/token-review", stack.endpoint())}), json!({})),
            ),
            (
                "admin.json",
                kubeconfig(
                    json!({"server": endpoint, "certificate-authority": "ca.pem"}),
                    json!({"token": ADMIN_TOKEN}),
                ),
            ),
        ] {
            std::fs::write(folder.path().join(name), contents).expect("a file");
        }

        let mut config = kube::Config::new(endpoint.parse().expect("a URL"));
        config.root_cert_file = Some(folder.path().join("ca.pem"));
        config.auth_info.token = Some(ADMIN_TOKEN.into());
        config.default_retry = false;
        let servers = Arc::new(Servers { processes: Default::default(), folder });
        let this = Self { admin: config.try_into().expect("a client"), stack: stack.clone(), servers };
        this.spawn("etcd", &format!(
            "--data-dir=etcd --unsafe-no-fsync --listen-client-urls=http://127.0.0.1:{etcd} --advertise-client-urls=http://127.0.0.1:{etcd}
             --listen-peer-urls=http://127.0.0.1:{peer} --initial-advertise-peer-urls=http://127.0.0.1:{peer}
             --initial-cluster=default=http://127.0.0.1:{peer}"
        ));
        this.spawn("kube-apiserver", &format!(
            "--etcd-servers=http://127.0.0.1:{etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
             --endpoint-reconciler-type=none --tls-cert-file=server.pem --tls-private-key-file=server.key
             --authorization-mode=RBAC --token-auth-file=tokens.csv --service-cluster-ip-range=10.96.0.0/24
             --service-account-issuer=https://127.0.0.1 --service-account-key-file=signing.pub --service-account-signing-key-file=signing.key
             --disable-admission-plugins=ServiceAccount,TaintNodesByCondition
             --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true
             --authentication-token-webhook-config-file=webhook.json --authentication-token-webhook-version=v1
             --authentication-token-webhook-cache-ttl=0s --audit-policy-file=audit.json --audit-log-path=audit.log"
        ));
        for path in ["/readyz", "/api/v1/namespaces/kube-system", "/api/v1/namespaces/default"] {
            until("the API server is ready", async || this.try_send("GET", path, Value::Null).await.is_ok())
                .await;
        }
        this.apply_rbac().await;

        let groups = |function| {
            serde_json::from_value(template::resource(function, "AccessEntry")["KubernetesGroups"].clone())
        };
        let entries = template::with_the_gate()
            .filter_map(|function| Some((function.to_owned(), groups(function).ok()?)));
        let access_entries = entries.chain([("operator".into(), vec!["system:masters".into()])]).collect();
        stack.world().cluster =
            Some(EksCluster { endpoint, authority, access_entries, ..EksCluster::default() });
        stack.world().workers().tags.insert("eks:cluster-name".into(), CLUSTER.into());
        stack.set("CLUSTER_NAME", CLUSTER);
        this
    }

    pub fn start_controller_manager(&self) {
        self.spawn(
            "kube-controller-manager",
            "--kubeconfig=admin.json --bind-address=127.0.0.1 --secure-port=0 --leader-elect=false
             --controllers=daemonset,podgc,disruption,replicaset,deployment,endpointslice,garbagecollector,resourcequota",
        );
    }

    fn spawn(&self, program: &str, arguments: &str) {
        let log = File::create(self.folder().join(format!("{program}.log"))).expect("a log");
        let mut command =
            command(tool(&format!("kubernetes/bin/{program}")), &dummy_env("nobody", self.stack.endpoint()));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.folder())
            .stdout(log.try_clone().expect("a log"))
            .stderr(log);
        self.servers
            .processes
            .lock()
            .expect("the processes")
            .push(command.spawn().expect("the server starts"));
    }

    /// It holds the servers' logs, and `admin.json` for kubectl.
    pub fn folder(&self) -> &Path {
        self.servers.folder.path()
    }

    async fn apply_rbac(&self) {
        for object in rbac() {
            let scope = object["metadata"]["namespace"]
                .as_str()
                .map(|it| format!("/namespaces/{it}"))
                .unwrap_or_default();
            let plural = format!("{}s", object["kind"].as_str().expect("a kind").to_lowercase());
            self.create(&format!("/apis/rbac.authorization.k8s.io/v1{scope}/{plural}"), object).await;
        }
    }

    /// As an administrator. `PATCH` is a merge patch.
    pub async fn try_send(&self, method: &str, path: &str, body: Value) -> kube::Result<Value> {
        send(&self.admin, method, path, body).await
    }

    pub fn client(&self) -> kube::Client {
        self.admin.clone()
    }

    /// The real one, as an administrator, in [`Self::folder`].
    pub async fn kubectl(&self, arguments: &str) -> Printed {
        let mut kubectl =
            command(tool("kubernetes/bin/kubectl"), &dummy_env("nobody", self.stack.endpoint()));
        kubectl.args(["--kubeconfig=admin.json", "--cache-dir=cache"]).args(arguments.split_whitespace());
        Printed::of(kubectl.current_dir(self.folder())).await
    }

    pub async fn send(&self, method: &str, path: &str, body: Value) -> Value {
        self.try_send(method, path, body).await.unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    pub async fn create(&self, path: &str, object: Value) -> Value {
        self.send("POST", path, object).await
    }

    /// `Null` if there is no such object.
    pub async fn get(&self, path: &str) -> Value {
        match self.try_send("GET", path, Value::Null).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Value::Null,
            other => other.unwrap_or_else(|error| panic!("GET {path}: {error}")),
        }
    }

    pub async fn list(&self, path: &str) -> Vec<Value> {
        self.get(path).await["items"].as_array().cloned().unwrap_or_default()
    }

    /// The functions' requests with this verb and resource, as the API server's audit log has them.
    pub fn requests(&self, verb: &str, resource: &str) -> Vec<Value> {
        let log = std::fs::read_to_string(self.folder().join("audit.log")).unwrap_or_default();
        let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries.filter(|it| it["verb"] == verb && it["objectRef"]["resource"] == resource).collect()
    }
}

pub(crate) async fn send(
    client: &kube::Client,
    method: &str,
    path: &str,
    body: Value,
) -> kube::Result<Value> {
    let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
    let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
    let request = http::Request::builder().method(method).uri(path).header("content-type", kind).body(body);
    Ok(serde_json::from_str(&client.request_text(request.expect("a request")).await?).unwrap_or_default())
}

/// The objects in `deploy/rbac.yaml`.
pub fn rbac() -> Vec<Value> {
    let text = std::fs::read_to_string(repository().join("deploy/rbac.yaml")).expect("the RBAC");
    serde_yaml_ng::Deserializer::from_str(&text)
        .map(|document| Value::deserialize(document).expect("valid YAML"))
        .collect()
}
