//! The worker behind real sockets.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use bytes::{Buf, Bytes, BytesMut};
use clockwork_proto::*;
use worker_sim::{Fault, Server, Simulator};

use crate::bench::{infer, input, load, register, state};

struct Client(TcpStream, BytesMut);

impl Client {
    fn connect(server: &Server) -> Self {
        Self::connect_to(server.address())
    }

    fn connect_to(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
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

#[test]
fn on_threads_each_worker_keeps_its_address_and_its_faults_and_all_stop_together() {
    let fault = Fault::errors().rate(1.0).worker(3);
    let simulator = Simulator::builder().workers(7).threads(3).fault(fault).build().unwrap();
    let server = simulator.listen("127.0.0.1:0").unwrap();
    let mut clients: Vec<_> = server.addresses().iter().copied().map(Client::connect_to).collect();
    for (worker, client) in clients.iter_mut().enumerate() {
        client.send([register("zero", 0, 1), load(0)]);
        assert!(matches!(client.receive(), Some(Reply::LoadModelFromDisk(_))));
        assert_eq!(matches!(client.receive().unwrap(), Reply::Error(_)), worker == 3);
    }
    drop(server);
    assert!(clients.iter_mut().all(|client| client.receive().is_none()));
}

#[test]
fn a_count_of_threads_out_of_range_is_refused() {
    for count in [0, 1025] {
        let error = Simulator::builder().threads(count).build().unwrap_err();
        assert_eq!(error.to_string(), format!("threads must be from 1 to 1024, not {count}"));
    }
}

#[test]
fn a_flood_of_lz4_inputs_is_answered_in_order_as_if_they_were_plain() {
    let server = Simulator::builder().threads(3).build().unwrap().listen("127.0.0.1:0").unwrap();
    let mut client = Client::connect(&server);
    client.send([register("resnet50_v2", 0, 1), load(0)]);
    assert!(matches!([client.receive(), client.receive()], [_, Some(Reply::LoadWeights(_))]));
    let blocks = [1, 2].map(|fill| Bytes::from(lz4_flex::block::compress(&input(fill))));
    // More than may wait at once, so that reading has to stop and go on.
    let compressed = (0..150).map(|action_id| {
        let input = blocks[action_id as usize % 2].clone();
        Infer { action_id, input_sizes: vec![input.len() as u32], input, ..infer(0) }
    });
    let plain = [(150, 1), (151, 2)].map(|(action_id, fill)| Infer {
        action_id,
        input: input(fill),
        ..infer(0)
    });
    client.send(compressed.chain(plain).map(Action::Infer));
    let outputs: Vec<_> = (0..152)
        .map(|id| match client.receive() {
            Some(Reply::Infer(result)) if result.action_id == id => result.output,
            other => panic!("{id}: {other:?}"),
        })
        .collect();
    assert!(outputs[0] != outputs[1] && outputs.chunks(2).all(|pair| pair == &outputs[150..]));
}
