use std::{future::poll_fn, net::SocketAddr, time::Duration};

use bytes::Buf;
use clockwork_proto::FrameQueue;
use tokio::io::AsyncReadExt;

use super::{acceptor::MOST_HANDSHAKES, *};
use crate::{Listener, Socket};

const OURS: &[u8] = b"the secret of this test";

fn secret(bytes: &[u8]) -> Secret {
    Secret::new(bytes).unwrap()
}

fn listen() -> (Listener, SocketAddr) {
    let tcp = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    tcp.set_nonblocking(true).unwrap();
    let address = tcp.local_addr().unwrap();
    (Listener::new(tcp, Some(secret(OURS))).unwrap(), address)
}

async fn connect(address: SocketAddr, secret: Secret) -> io::Result<Socket> {
    Socket::connect(address, Some(secret)).await
}

async fn accept(listener: &mut Listener) -> Socket {
    poll_fn(|cx| listener.poll_accept(cx)).await.unwrap().0
}

/// Sends and reads side by side, and reads only when the socket says that it may.
async fn pass(from: &mut Socket, to: &mut Socket, bytes: &[u8]) {
    let mut unsent = FrameQueue::new();
    unsent.push_raw(&bytes.to_vec().into());
    let passing = poll_fn(|cx| {
        let _ = from.poll_send(cx, &mut unsent).map(Result::unwrap);
        while to.may_be_readable(cx) {
            assert!(matches!(to.poll_receive(cx), std::task::Poll::Ready(Ok(1..))));
        }
        match to.received.len() < bytes.len() {
            true => std::task::Poll::Pending,
            false => std::task::Poll::Ready(()),
        }
    });
    tokio::time::timeout(Duration::from_secs(120), passing).await.unwrap();
    assert!(to.received.split() == bytes && !unsent.has_remaining());
}

#[tokio::test]
async fn more_than_any_buffer_holds_passes_both_ways_and_then_the_end() {
    let (mut listener, address) = listen();
    let as_saved = ["\u{feff}".as_bytes(), OURS, b"\r\n"].concat();
    let mut controller = connect(address, secret(&as_saved)).await.unwrap();
    let mut worker = accept(&mut listener).await;
    let large: Vec<_> = (0..251).cycle().take(20 << 20).collect();
    pass(&mut controller, &mut worker, &large).await;
    pass(&mut worker, &mut controller, &large).await;
    drop(controller);
    assert_eq!(poll_fn(|cx| worker.poll_receive(cx)).await.unwrap(), 0);
}

#[tokio::test]
async fn each_end_refuses_the_other_without_the_secret() {
    let (mut listener, address) = listen();
    let other = secret(b"the secret of another test");
    let refusal = connect(address, other.clone()).await.unwrap_err();
    assert_eq!(refusal.kind(), io::ErrorKind::InvalidData);

    // One that would go on with our worker, as an honest controller with another secret does not.
    let mut trusting = (*secret(OURS).controller).clone();
    trusting.client_auth_cert_resolver = other.controller.client_auth_cert_resolver.clone();
    let mut stranger =
        connect(address, Secret { controller: trusting.into(), ..other }).await.unwrap();
    let refusal = poll_fn(|cx| stranger.poll_receive(cx)).await.unwrap_err();
    assert!(refusal.to_string().contains("fatal alert"), "{refusal}");

    let mut controller = connect(address, secret(OURS)).await.unwrap();
    pass(&mut controller, &mut accept(&mut listener).await, b"the first to be let in").await;
}

#[tokio::test]
async fn idle_strangers_make_room_for_a_controller() {
    let (mut listener, address) = listen();
    let mut strangers = Vec::new();
    for _ in 0..MOST_HANDSHAKES {
        strangers.push(TcpStream::connect(address).await.unwrap());
    }
    let mut controller = connect(address, secret(OURS)).await.unwrap();
    pass(&mut controller, &mut accept(&mut listener).await, b"let in").await;
    let dropped = tokio::time::timeout(Duration::from_secs(25), strangers[0].read_u8()).await;
    assert_eq!(dropped.unwrap().unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
}

#[test]
fn a_secret_is_long_and_each_new_one_differs() {
    for refused in [&b""[..], b"   fifteen letters   \n", &[b'x'; MOST_BYTES + 1]] {
        assert!(Secret::new(refused).unwrap_err().to_string().contains("from 16 to"));
    }
    assert!(Secret::read(Path::new("/dev/zero")).is_err());
    let [first, second] = [(); 2].map(|()| Secret::invent().unwrap());
    assert!(first.len() == 64 && first != second);
}
