//! What someone between two hosts can read and change.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use podrun_collective::{Op, Result};

use crate::{job_of, open_hosts_by};

const SECRET: &[u8; 16] = b"our only weights";
/// This lies past the handshake and the small frames, in the first piece of data.
const PLACE: usize = 5000;

/// Passes a stream on, and keeps a copy in `seen`. `change` gets each chunk, with its offset.
fn pass(
    mut from: TcpStream,
    mut to: TcpStream,
    seen: &Mutex<Vec<u8>>,
    change: fn(usize, &mut [u8]),
) {
    let (mut chunk, mut offset) = (vec![0; 1 << 16], 0);
    while let Ok(len @ 1..) = from.read(&mut chunk) {
        seen.lock().unwrap().extend(&chunk[..len]);
        change(offset, &mut chunk[..len]);
        offset += len;
        if to.write_all(&chunk[..len]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}

/// An all-reduce through a relay. Returns whether each sum is right, and what the relay has seen.
fn relayed(is_encrypted: bool, change: fn(usize, &mut [u8])) -> (Vec<Result<bool>>, Vec<u8>) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let relay = |port| {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let (own_port, seen) = (listener.local_addr().unwrap().port(), Arc::clone(&seen));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect((Ipv4Addr::LOCALHOST, port)) else { continue };
                for ends in [[&client, &server], [&server, &client]] {
                    let ([from, to], seen) = (ends.map(|it| it.try_clone().unwrap()), seen.clone());
                    thread::spawn(move || pass(from, to, &seen, change));
                }
            }
        });
        own_port
    };
    let outcomes = job_of(open_hosts_by(&[1, 1], is_encrypted, relay), &[1, 1], |_, group| {
        let mut data = SECRET.repeat(1 << 16);
        group.all_reduce(&mut data, Op::Sum)?;
        group.barrier()?;
        Ok(data == SECRET.map(|byte| 2 * byte).repeat(1 << 16))
    });
    (outcomes, seen.lock().unwrap().clone())
}

#[test]
fn only_without_encryption_can_the_data_be_read() {
    for is_encrypted in [true, false] {
        let (outcomes, seen) = relayed(is_encrypted, |_, _| ());
        assert!(outcomes.into_iter().all(Result::unwrap));
        assert_eq!(seen.windows(SECRET.len()).any(|bytes| bytes == SECRET), !is_encrypted);
    }
}

#[test]
fn a_changed_bit_is_the_cause_of_the_failure_and_without_encryption_a_wrong_sum() {
    let flip = |offset: usize, chunk: &mut [u8]| {
        PLACE
            .checked_sub(offset)
            .and_then(|at| chunk.get_mut(at))
            .into_iter()
            .for_each(|it| *it ^= 1);
    };
    for outcome in relayed(true, flip).0 {
        let error = outcome.unwrap_err().to_string();
        assert!(error.starts_with("data was changed, replayed or reordered"), "{error}");
    }
    assert!(!relayed(false, flip).0.into_iter().any(Result::unwrap));
}
