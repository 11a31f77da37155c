//! The worker behind real sockets.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use bytes::{Buf, BytesMut};
use clockwork_proto::*;
use worker_sim::{Server, Simulator};

use crate::bench::{load, register, state};

struct Client(TcpStream, BytesMut);

impl Client {
    fn connect(server: &Server) -> Self {
        let stream = TcpStream::connect(server.address()).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self(stream, BytesMut::new())
    }

    fn send(&mut self, actions: impl IntoIterator<Item = Action>) {
        let mut queue = FrameQueue::new();
        actions
            .into_iter()
            .for_each(|action| queue.push(&action, ClockSync::new().stamp(1)).unwrap());
        std::io::copy(&mut queue.reader(), &mut self.0).unwrap();
    }

    /// `None` once the worker has hung up.
    fn receive(&mut self) -> Option<Reply> {
        loop {
            if let Some(frame) = Frame::decode(&mut self.1).unwrap() {
                return Some(frame.message);
            }
            let mut chunk = [0; 65536];
            let count = self.0.read(&mut chunk).unwrap();
            self.1.extend_from_slice(chunk.get(..count).filter(|_| count > 0)?);
        }
    }
}

#[test]
fn no_connection_harms_another() {
    let server = Simulator::builder().build().unwrap().listen("127.0.0.1:0").unwrap();
    let mut steady = Client::connect(&server);
    steady.send([register("resnet50_v2", 0, 4)]);
    assert!(matches!(steady.receive(), Some(Reply::LoadModelFromDisk(_))));

    let mut garbage = Client::connect(&server);
    garbage.0.write_all(&[0xff; 48]).unwrap();
    assert_eq!(garbage.receive(), None);
    let mut hasty = Client::connect(&server);
    hasty.send([load(1), load(2)]);
    hasty.0.write_all(&[1; 20]).unwrap();
    drop(hasty);

    steady.send([load(3)]);
    assert!(matches!(steady.receive(), Some(Reply::LoadWeights(result)) if result.action_id == 3));
    drop(server);
    assert_eq!(steady.receive(), None);
}

#[test]
fn a_connection_that_reads_late_is_paused_and_loses_nothing() {
    let server = Simulator::builder().build().unwrap().listen("127.0.0.1:0").unwrap();
    let (mut late, mut other) = (Client::connect(&server), Client::connect(&server));
    // Each state is then 4 MB, so these are well over the 64 MiB that may wait.
    late.send([register(&format!("{}/zero/model", "x".repeat(4000)), 0, 1000)]);
    late.send(std::iter::repeat_n(state(), 30));
    other.send([load(-1)]);
    assert!(matches!(other.receive(), Some(Reply::Error(_))));
    assert_eq!((0..31).map_while(|_| late.receive()).count(), 31);
}
