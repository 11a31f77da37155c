//! HTTPS, the bearer token, headers, and the flags for inference servers.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpListener,
    path::Path,
    sync::Arc,
    thread,
};

use rustls::{ServerConfig, ServerConnection, StreamOwned, pki_types::PrivateKeyDer};

use crate::{
    support::{PATIENCE, read_json, stressctl},
    trial_support::{BRIEF_CASE, Lab, scripted},
};

const TOKEN: &str = "s3cr3t-t0k3n";

/// Serves a model `good`, and a model `echo` whose errors repeat the request's headers. Under
/// `/odd` it serves one model, whose name has control characters. With the header `x-sheds` it
/// turns away every eighth Infer on a connection.
fn serve(stream: impl Read + Write) -> io::Result<()> {
    let (mut stream, mut infers) = (BufReader::new(stream), 0);
    loop {
        let lines = (&mut stream).lines().map_while(Result::ok);
        let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("; ");
        let Some(path) = head.split(' ').nth(1) else { return Ok(()) };
        let length = head.split("; ").find_map(|line| line.strip_prefix("content-length: "));
        stream.read_exact(&mut vec![0; length.map_or(0, |length| length.parse().unwrap())])?;
        let odd = path.replace("odd/v2/models/a%09b%0Ac%1B%5B2J", "team/v2/models/good");
        infers += u32::from(path.ends_with("/infer"));
        let (status, body) =
            match odd.replace("/odd", "/team").strip_prefix("/team/v2").unwrap_or("unknown") {
                _ if path == "/odd/v2/repository/index" => {
                    (200, r#"[{"name": "a\tb\nc\u001b[2J", "state": "READY"}]"#)
                }
                _ if !head.contains(&format!("Bearer {TOKEN}")) => (401, "who are you?"),
                "" => (200, r#"{"name": "gateway"}"#),
                "/repository/index" => (
                    200,
                    r#"[{"name": "good", "state": "READY"}, {"name": "echo", "state": "READY"}]"#,
                ),
                "/models/good" | "/models/echo" => {
                    (200, r#"{"inputs": [{"name": "x", "datatype": "INT8", "shape": [1]}]}"#)
                }
                "/models/good/infer" if head.contains("x-sheds") && infers % 8 == 0 => (429, ""),
                "/models/good/infer" => (200, r#"{"outputs": []}"#),
                _ => (500, head.as_str()),
            };
        write!(
            stream.get_mut(),
            "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )?;
    }
}

/// Returns its URL, and writes its certificate as `ca.pem`.
fn https_server(folder: &Path) -> String {
    let signed = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    fs::write(folder.join("ca.pem"), signed.cert.pem()).unwrap();
    let key = PrivateKeyDer::try_from(signed.signing_key.serialize_der()).unwrap();
    #[allow(deprecated)]
    let config = ServerConfig::builder().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![signed.cert.der().clone()], key).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/team/", listener.local_addr().unwrap());
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            socket.set_nodelay(true).unwrap();
            let tls = ServerConnection::new(config.clone()).unwrap();
            thread::spawn(move || serve(StreamOwned::new(tls, socket)));
        }
    });
    url
}

/// The exit status and all that was printed, with only `ca.pem` trusted.
fn run(folder: &Path, token: &str, arguments: &str) -> (Option<i32>, String) {
    let mut command = assert_cmd::Command::new(env!("CARGO_BIN_EXE_stressctl"));
    command.current_dir(folder).args(arguments.split_whitespace()).timeout(PATIENCE);
    command.env_remove("SSL_CERT_DIR").env("SSL_CERT_FILE", "ca.pem").env("STRESSCTL_TOKEN", token);
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn the_token_is_sent_over_https_and_appears_nowhere_even_if_the_server_repeats_it() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, url) = (folder.path(), https_server(folder.path()));
    fs::write(folder.join("token"), format!("\u{feff}{TOKEN}\r\n")).unwrap();
    for (variable, flag) in [(TOKEN, ""), ("another", "--token-file token")] {
        let output = "--out out --overwrite --log-actions out/actions.tsv --log-level trace";
        let flags = format!("--workers {url} {flag} --warmup 0s --duration 2s {output}");
        let (code, mut all) = run(folder, variable, &flags);
        assert!(code == Some(1) && all.contains("Bearer [token]"), "{all}");
        assert!(read_json(folder.join("out/summary.json"))["infer"]["count"].as_u64() > Some(0));
        for file in fs::read_dir(folder.join("out")).unwrap() {
            all += &fs::read_to_string(file.unwrap().path()).unwrap();
        }
        assert!(!all.contains(TOKEN));
    }
}

#[test]
fn headers_are_sent_and_their_values_appear_nowhere() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, url) = (folder.path(), https_server(folder.path()));
    let lines = format!("Authorization: Bearer {TOKEN}\r\n\r\nHost: inner.example\r\n");
    fs::write(folder.join("headers"), lines).unwrap();
    let output = "--out out --log-actions out/actions.tsv --log-level trace";
    let flags = "--header @headers --header X-Key:k3y-k3y --warmup 0s --duration 2s";
    let (code, mut all) = run(folder, "outranked", &format!("--workers {url} {flags} {output}"));
    assert_eq!(code, Some(1), "{all}");
    for name in ["authorization", "host", "x-key"] {
        assert!(all.contains(&format!("{name}: [header]")), "{name}: {all}");
    }
    for file in fs::read_dir(folder.join("out")).unwrap() {
        all += &fs::read_to_string(file.unwrap().path()).unwrap();
    }
    assert!([TOKEN, "inner.example", "k3y-k3y"].iter().all(|secret| !all.contains(secret)));
}

#[test]
fn a_search_counts_shed_load_as_misses_and_not_as_errors() {
    let folder = tempfile::tempdir().unwrap();
    let url = https_server(folder.path());
    let flags =
        "--model good --slo 100ms --percentile 50 --start-rate 40 --max-rate 40 --out found";
    let flags = format!("search --workers {url} --header x-sheds:yes {flags}");
    let (code, printed) = run(folder.path(), TOKEN, &flags);
    assert_eq!(code, Some(0), "{printed}");
    let probe = &read_json(folder.path().join("found/search.json"))["probes"][0];
    assert!(probe["shed"].as_u64() > Some(0) && probe["requests"]["missed"].as_u64() > Some(0));
}

#[test]
fn a_models_name_stays_in_its_cell_of_the_action_log() {
    let folder = tempfile::tempdir().unwrap();
    let url = https_server(folder.path()).replace("team", "odd");
    let flags = format!("--workers {url} --warmup 0s --duration 1s --log-actions log");
    let (code, printed) = run(folder.path(), TOKEN, &flags);
    assert_eq!(code, Some(0), "{printed}");
    let log = fs::read_to_string(folder.path().join("log")).unwrap();
    assert!(log.contains("\ta\\tb\\nc\\u{1b}[2J\t") && !log.contains('\u{1b}'));
    assert!(log.lines().all(|line| line.split('\t').count() == 13));
}

#[test]
fn a_search_finds_a_rate_that_a_server_meets() {
    let folder = tempfile::tempdir().unwrap();
    let url = https_server(folder.path());
    let flags =
        "--model good --slo 100ms --percentile 50 --start-rate 10 --max-rate 20 --out found";
    let (code, printed) = run(folder.path(), TOKEN, &format!("search --workers {url} {flags}"));
    assert_eq!(code, Some(0), "{printed}");
    let search = read_json(folder.path().join("found/search.json"));
    assert_eq!((search["rate"].as_f64(), search["limit"].as_str()), (Some(20.0), Some("max-rate")));
    assert!(!search.to_string().contains(TOKEN));
}

#[test]
fn a_wrong_token_or_an_unknown_certificate_stops_the_start() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let [stranger, trusted] = [(); 2].map(|()| https_server(folder));
    for (url, token, cause) in [(trusted, "wrong", "HTTP 401"), (stranger, TOKEN, "certificate")] {
        let (code, all) = run(folder, token, &format!("--workers {url} --connect-timeout 3s"));
        assert!(code == Some(3) && all.contains(cause), "{all}");
    }
}

#[test]
fn flags_that_cannot_apply_are_refused_before_anything_is_sent() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("bad.json"), "{\"inputs\": 3}").unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("--workers http://{}", listener.local_addr().unwrap());
    for (flags, cause) in [
        ("--pid 1", "--pid is for inference servers"),
        ("SERVER --cycles 3", "--model or --all-models"),
        ("SERVER --no-infer", "--model or --all-models"),
        ("SERVER --model a --cycles 0", "at least 1"),
        ("SERVER --model a --cycles 3 --rate 5", "a closed loop"),
        ("SERVER --model a --all-models", "cannot be used with"),
        ("SERVER --pid 1,2", "one for each worker"),
        ("SERVER --metrics localhost:8002", "must begin with http://"),
        ("SERVER --input bad.json", "no list of \"inputs\""),
        ("SERVER --header s3cr3t", "expected 'Name: value'"),
        ("SERVER --header s3cr3t/:x", "a header's name"),
        ("SERVER --header Host:s3cr3t/x", "one Host header"),
        ("SERVER --header Content-Length:1", "set by the protocol"),
        ("SERVER --metrics grpc://127.0.0.1:1", "begins with http://"),
        ("SERVER --token-file bad.json", "one word"),
    ] {
        let ran = stressctl(folder.path(), &flags.replace("SERVER", &server)).expect(2);
        assert!(ran.stderr.contains(cause), "{flags}: {}", ran.stderr);
        assert!(!ran.stderr.contains("s3cr3t"));
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn a_server_can_be_an_experiments_worker() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("{}/team", listener.local_addr().unwrap());
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            thread::spawn(move || serve(socket));
        }
    });
    let group = scripted(1, &format!("echo listening on {address}; sleep 600"));
    let group = group.replace("{address}", "-") + "protocol = 'http'\n";
    let lab = Lab::new(&[&group, BRIEF_CASE]);
    fs::write(lab.path().join("ca.pem"), "").unwrap();

    // It fails by the errors of the model `echo`.
    let (code, printed) = run(lab.path(), TOKEN, "start e --trial t");
    assert_eq!(code, Some(1), "{printed}");
    let summary = lab.json("results/0-run/summary.json");
    assert_eq!(summary["gpus"][0]["worker"], format!("http://{address}"));
    assert!(summary["infer"]["count"].as_u64() > Some(0));

    let lab = Lab::new(&[&group, "[[cases]]\nall-models = true"]);
    lab.run("start", "--dry-run").expect(0);
}
