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
        ("a,12345\n\"b\";\"9000\"\n::1\t7000\nc 8000", "a:12345 b:9000 [::1]:7000 c:8000"),
        ("gpu01:8\ngpu02 8\n#gpu03:8\ngpu04:8000", "gpu01 gpu02 gpu04:8000"),
        ("id,host\n#N/A,a\n#102,b\n# a note\nTotal,2", "a b"),
        ("Host,GPUs\na,8\n# b,8\nTotal,8", "a"),
        ("a\nb\nTotal,2", "a b"),
        (
            "NodeName=DEFAULT CPUs=8\nNodeName=g[1-2],h Gres=gpu:8\nPartitionName=p Nodes=ALL\nk",
            "g1 g2 h k",
        ),
        ("gpu01,gpu02;gpu03", "gpu01 gpu02 gpu03"),
        ("Host   Port\ngpu01  9", "gpu01:9"),
        ("Fleet;;\nPort;Notes;Hostname\n9.0;\"a;\nb\";gpu01\n;;\n;;gpu02", "gpu01:9 gpu02"),
        ("#,Name,Host,GPUs\n1,Ada,\"gpu[1,3]\",8\n", "gpu1 gpu3"),
        ("sep=;\nhost;port\na;1\nhost;port\nb;2", "a:1 b:2"),
        ("worker,gpu,p99,host\na:1,0,5,x\na:1,1,5,x", "a:1"),
        ("# host,port\na,9000", "a:9000"),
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
        ("a\n#N/A\nb", "line 2: it is not clear what \"#N/A\" is"),
        ("a\n#102,gpu02", "line 2: it is not clear"),
        ("a\nhost=b", "line 2: it is not clear what \"host=b\" is"),
        ("host,port\na,1\n\n#N/A,2", "line 4: it is not clear what \"#N/A\" is"),
        ("host,rack\na,r1\nb,\"\nc,\"\nd,r2", "line 3: a quote stands alone"),
        ("host,note\na,\"big\nb,19\" rack\nc,", "line 2: a quote is not closed"),
        ("host,port\na,1\nb,\"\"\"\"", "line 3: \"\\\"\" is not a port"),
        ("host,rack,,host,rack\na,1,,b,2", "line 1: there are two tables"),
        ("host,rack,,\na,1,,b2", "line 2: \"b2\" is under no heading"),
        ("host,rack\na,1\nrack,host\nr,b", "line 3: it is a header unlike the first"),
        ("gpu01,1\nhost,port\nb,1", "line 1: \"gpu01\" is above the header on line 2"),
        ("gpu01\nHost\nb", "line 1: \"gpu01\" is above the header"),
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
    fn the_way_a_file_is_saved_changes_nothing(hosts in prop::collection::btree_set("[a-z]{1,5}:[2-9][0-9]{3}", 1..5), end in "( |\t|,|;| # [ -~]{0,9})?(\n|\r\n|\r){1,3}") {
        let hosts = Vec::from_iter(hosts);
        prop_assert_eq!(in_file(&(hosts.join(&end) + &end), spelled).unwrap(), hosts.join(" "));
    }
}
