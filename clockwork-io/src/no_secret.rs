//! Without the `secret` feature there can be no secret, so callers need no `cfg` of their own.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    task::{Context, Poll},
};

use bytes::BytesMut;
use clockwork_proto::FrameQueue;
use tokio::net::TcpStream;

/// It has no values without the `secret` feature.
#[derive(Clone, Debug)]
pub enum Secret {}

pub(crate) type Acceptor = Secret;
pub(crate) type PrivateStream = Secret;

impl Secret {
    pub(crate) async fn connect(&self, _: TcpStream) -> io::Result<Self> {
        match *self {}
    }

    pub(crate) fn open(_: TcpListener, secret: Self) -> io::Result<Self> {
        match secret {}
    }

    pub(crate) fn poll_accept(&self, _: &Context<'_>) -> Poll<io::Result<(Self, SocketAddr)>> {
        match *self {}
    }

    pub(crate) fn poll_read_ready(&self, _: &Context<'_>) -> Poll<()> {
        match *self {}
    }

    pub(crate) fn poll_read(&self, _: &Context<'_>, _: &mut BytesMut) -> Poll<io::Result<usize>> {
        match *self {}
    }

    pub(crate) fn poll_send(&self, _: &Context<'_>, _: &FrameQueue) -> Poll<io::Result<()>> {
        match *self {}
    }
}
