use proptest::prelude::*;

use super::*;

fn spelled(argument: &str) -> Result<String, Failure> {
    let workers = resolve(&[argument.into()])?;
    Ok(workers.iter().map(Endpoint::to_string).collect::<Vec<_>>().join(" "))
}

fn in_file<T>(text: &str, read: impl Fn(&str) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    read(&format!("@{}", file.path().display()))
}

#[test]
fn an_argument_holds_ranges_and_names_to_look_up() {
    assert_eq!(spelled("a[1,3]:7, [::1]:8,dns:80").unwrap(), "a1:7 a3:7 [::1]:8 dns:80");
    assert!(spelled("dns:localhost:7").unwrap().starts_with("127.0.0.1:7"));
    assert!(spelled("dns:localhost").unwrap().starts_with("127.0.0.1:12345"));
    assert!(spelled("dns:localhost:x").unwrap_err().message.contains("the port must be"));
}

#[test]
fn files_that_people_have_give_their_hosts() {
    for (text, workers) in [
        ("gpu01 slots=8\ngpu02\tslots=8 max_slots=8 # new\ngpu01 slots=8", "gpu01 gpu02"),
        ("Host\ngpu01\ngpu02", "gpu01 gpu02"),
        ("The new rack\n\nHost name\ngpu[01,02]:9", "gpu01:9 gpu02:9"),
        ("gpu01,12345\n\"gpu02\";\"9\"\n::1\t7\ngpu03 8", "gpu01:12345 gpu02:9 [::1]:7 gpu03:8"),
        ("gpu01,gpu02;gpu03", "gpu01 gpu02 gpu03"),
        ("Host   Port\ngpu01  9", "gpu01:9"),
        ("Fleet;;\nPort;Notes;Hostname\n9.0;\"a;\nb\";gpu01\n;;\n;;gpu02", "gpu01:9 gpu02"),
        ("#,Name,Host,GPUs\n1,Ada,\"gpu[1,3]\",8\n", "gpu1 gpu3"),
        ("sep=;\nhost;port\na;1\nhost;port\nb;2", "a:1 b:2"),
        ("worker,gpu,p99,host\na:1,0,5,x\na:1,1,5,x", "a:1"),
        ("# host,port\na,1", "a:1"),
        // Hosts that are named like headings.
        ("worker\n", "worker"),
        ("a\nnode\nb", "a node b"),
        ("server,9000\nserver2,9000", "server:9000 server2:9000"),
        ("node,node2\nnode3", "node node2 node3"),
    ] {
        assert_eq!(in_file(text, spelled).unwrap(), workers, "{text:?}");
    }
}

#[test]
fn a_bad_line_is_named_and_an_empty_list_is_refused() {
    for (text, complaint) in [
        ("a\r\n\r\nb:x", "line 3: \"b:x\""),
        ("a,1\nb,70000", "line 2: \"70000\" is not a port"),
        ("a,1,rack7", "line 1: it is not clear what \"rack7\" is"),
        ("10.0.0.1 gpu01", "line 1: it is not clear what \"gpu01\" is"),
        ("Title\nhost,port\na,1\n,2", "line 4: it has nothing under \"host\""),
        ("host,port\na,http", "line 2: \"http\" is not a port"),
        ("host,note\na,\"open\nb,\n", "line 2: a quote is not closed"),
        ("host,port\n", "it lists no worker"),
        ("Host\n", "it lists no worker"),
        ("# nobody\n", "it lists no worker"),
    ] {
        let message = in_file(text, spelled).unwrap_err().message;
        assert!(message.contains(complaint), "{message}");
    }
    assert!(resolve(&[String::new()]).is_err());
}

#[test]
fn a_list_is_refused_as_soon_as_it_is_too_large() {
    let full: String = (0..MAX_WORKERS).map(|number| format!("a{number},")).collect();
    assert_eq!(in_file(&full, |file| resolve(&[file.into()])).unwrap().len(), MAX_WORKERS);
    let long = format!("a\n{}", "b".repeat(MAX_ADDRESS_BYTES + 1));
    for extra in [full + "\nb", long, "a\nb[1-100000]".into()] {
        assert!(in_file(&extra, spelled).unwrap_err().message.contains("line 2: a list can have"));
    }
}

#[test]
fn nodes_are_names_that_ssh_cannot_mistake() {
    let nodes = |argument: &str| nodes(&[argument.into()]);
    assert_eq!(nodes("me@a[1-2],A1,::1").unwrap(), ["me@a1", "me@a2", "::1"]);
    assert_eq!(in_file("host,port\na,1\na,2", nodes).unwrap(), ["a"]);
    for bad in ["-v", "me@-v", "a:22", "a b", "http://a", "me@", "a[1-10001]"] {
        assert!(nodes(bad).is_err(), "{bad}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_way_a_file_is_saved_changes_nothing(hosts in prop::collection::btree_set("[a-z]{1,5}:[1-9][0-9]{0,3}", 1..5), end in "( |\t|,|;| # [ -~]{0,9})?(\n|\r\n|\r){1,3}") {
        let hosts = Vec::from_iter(hosts);
        prop_assert_eq!(in_file(&(hosts.join(&end) + &end), spelled).unwrap(), hosts.join(" "));
    }
}
