//! moto: a reading of AWS that we did not write.

use std::process::Stdio;

use offramp_model::settings::Settings;
use offramp_shared::Offramp;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Child,
};

use crate::{
    process,
    sim::{REGION, dummy_env, dummy_sdk},
    until,
};

pub struct Moto {
    pub endpoint: String,
    port: u16,
    _server: Child,
}

impl Moto {
    pub async fn start() -> Self {
        let port = process::free_port();
        let endpoint = format!("http://127.0.0.1:{port}");
        let mut command =
            process::command(process::tool("python/bin/moto_server"), &dummy_env("moto", &endpoint));
        command
            .args(["--host", "127.0.0.1", "--port", &port.to_string()])
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let server = command.spawn().expect("moto starts");
        until("moto is up", async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
        Self { endpoint, port, _server: server }
    }

    pub fn offramp(&self, settings: &[(&str, &str)]) -> Offramp {
        let lookup = |name: &str| {
            settings
                .iter()
                .find(|(it, _)| name == format!("OFFRAMP_{it}"))
                .map(|(_, value)| value.to_string())
        };
        Offramp::new(Settings::read(lookup).expect("good settings"), &dummy_sdk("moto", &self.endpoint))
    }

    /// Makes an EC2 call to set a test up, and gives the text of the first `field` in the answer.
    pub async fn ec2(&self, query: &str, field: &str) -> String {
        let body = format!("Version=2016-11-15&Action={query}");
        let request = format!(
            "POST / HTTP/1.0\r\nHost: 127.0.0.1\r\nContent-Type: application/x-www-form-urlencoded\r\nContent-Length: {}\r\n\
             Authorization: AWS4-HMAC-SHA256 Credential=moto/20260101/{REGION}/ec2/aws4_request, Signature=0\r\n\r\n{body}",
            body.len()
        );
        let (mut server, mut answer) =
            (TcpStream::connect(("127.0.0.1", self.port)).await.expect("moto"), String::new());
        server.write_all(request.as_bytes()).await.expect("a request");
        server.read_to_string(&mut answer).await.expect("an answer");
        let value = answer.split(&format!("<{field}>")).nth(1).and_then(|rest| rest.split('<').next());
        value.unwrap_or_else(|| panic!("no {field} in {answer}")).to_owned()
    }
}
