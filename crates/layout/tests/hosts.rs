//! Host lists and host files, as people write them.

use podrun_layout::hosts::{ListedHost, parse_file, parse_list};
use podrun_layout::text::decode;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn shown(hosts: &[ListedHost]) -> String {
    let one = |ListedHost { name, slots }: &ListedHost| {
        let [wanted, most] = [("*", slots.wanted), ("<", slots.most)]
            .map(|(sign, count)| count.map(|count| format!("{sign}{count}")).unwrap_or_default());
        format!("{name}{wanted}{most}")
    };
    hosts.iter().map(one).collect::<Vec<_>>().join(" ")
}

#[test]
fn lists_have_ranges_slots_users_and_addresses() {
    for (text, expected) in [
        ("a,b[0-2]", "a b0 b1 b2"),
        (" a , n[08-10, 7]x ,", "a n08x n09x n10x n7x"),
        ("r[1-2]n[1-2]:2", "r1n1*2 r1n2*2 r2n1*2 r2n2*2"),
        ("a:4,b : 2,A", "a*5 b*2"),
        ("me@a.example,10.0.0.[1-2]", "me@a.example 10.0.0.1 10.0.0.2"),
        ("fd00::1,[fd00::2]:3,[::1]", "fd00::1 fd00::2*3 ::1"),
    ] {
        assert_eq!(shown(&parse_list(text).unwrap()), expected);
    }
}

#[test]
fn the_files_of_open_mpi_mpich_deepspeed_and_grid_engine_read_alike_however_they_are_saved() {
    let wide: Vec<u8> =
        "\u{feff}a:2\r\nb:1\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        &b"a slots=2\nb slots=1\n"[..],
        b"a:2\nb:1",
        b"\xef\xbb\xbf# caf\xe9\r\n\r\n\ta\tSLOTS = 2  # two\r\nb slots 1\r\n",
        b"a\rb 1\ra\r",
        b"a 2 all.q@a UNDEFINED\nb 1 all.q@b.example.org <NULL>\n",
        b"a 1 all.q@a 0,0:0,1\nb 1 long.q@b\na 1 short.q UNDEFINED\n",
        &wide,
    ] {
        assert_eq!(shown(&parse_file(&decode(bytes)).unwrap()), "a*2 b*1");
    }
    assert_eq!(shown(&parse_file("a 2 me@b 3").unwrap()), "a*2 me@b*3");
    let more = parse_file("a slots=2 max_slots=4 user=me\nb max-slots=3\n").unwrap();
    assert_eq!(shown(&more), "me@a*2<4 b*3<3");
}

#[test]
fn what_is_wrong_is_named_with_its_line() {
    for (text, expected) in [
        ("# none\n", "it names no host"),
        ("a\n-oProxyCommand", "line 2: \"-oProxyCommand\" is no host's name"),
        ("a -oProxyCommand=x", "which podrun does not know"),
        ("a:2:ifhn=10.0.0.1", "\"a\" has \"ifhn\", which podrun does not know"),
        ("me@-a", "is no host's name"),
        ("a user=-l", "is no host's name"),
        ("a;b", "is no host's name"),
        ("a:2222", "a port belongs in ~/.ssh/config"),
        ("a slots=0", "give 1 to 1024"),
        ("a:2 slots=4", "both 2 and 4"),
        ("slots=4", "follows no host"),
        ("n[3-1]", "no valid range"),
        ("n[1-2", "no valid range"),
        ("n[0-4000000000]", "more than 65536 hosts"),
        ("n[0-999]m[0-999]", "more than 65536 hosts"),
    ] {
        let error = parse_file(text).unwrap_err();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 5000, failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_name_can_act_as_an_option_or_as_shell_syntax(text in "[-a1@:=, \\[\\]$;é\n]{0,10}") {
        for ListedHost { name, .. } in parse_list(&text).unwrap_or_default() {
            prop_assert!(name.split('@').all(|part| !part.is_empty() && !part.starts_with('-')));
            prop_assert!(name.chars().all(|letter| "-a1@:0".contains(letter) || letter.is_ascii_digit()));
        }
    }
}
