//! Where a worker listens.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs},
};

use nix::net::if_::InterfaceFlags;
use procfs::net::{TcpState, tcp, tcp6};

use super::{process::host_name, store::Mode};

pub struct Host {
    pub ip: IpAddr,
    /// A name that resolves to `ip`. Reports then name the node.
    name: Option<String>,
}

impl Host {
    pub fn own(mode: Mode) -> Self {
        let loopback = Self { ip: Ipv4Addr::LOCALHOST.into(), name: None };
        if mode == Mode::Local {
            return loopback;
        }
        // Its third word is the address at which the launcher reached this node.
        let reached_at = std::env::var("SSH_CONNECTION").ok().filter(|_| mode == Mode::Ssh);
        if let Some(ip) = reached_at.and_then(|words| words.split(' ').nth(2)?.parse().ok()) {
            return Self { ip, name: None };
        }
        let own = interface_addresses();
        let names = std::env::var("SLURMD_NODENAME").into_iter().chain([host_name()]);
        let mut named = names.filter_map(|name| {
            let resolved = (name.as_str(), 0).to_socket_addrs().ok()?;
            let ips = resolved.map(|address| address.ip()).filter(|ip| own.contains(ip));
            Some(Self { ip: ips.min_by_key(IpAddr::is_ipv6)?, name: Some(name) })
        });
        // Debian resolves a machine's own name to 127.0.1.1, which no other node could reach.
        let unnamed = || Some(Self { ip: *own.iter().min_by_key(|ip| ip.is_ipv6())?, name: None });
        named.next().or_else(unnamed).unwrap_or(loopback)
    }

    /// For a launcher that may not know the node by its own name.
    pub fn by_number(self) -> Self {
        Self { name: None, ..self }
    }

    pub fn free_port(&self) -> io::Result<u16> {
        Ok(TcpListener::bind((self.ip, 0))?.local_addr()?.port())
    }

    pub fn address(&self, port: u16) -> String {
        let numeric = || SocketAddr::new(self.ip, port).to_string();
        self.name.as_ref().map_or_else(numeric, |name| format!("{name}:{port}"))
    }

    /// How others reach a worker that says it listens on `announced`.
    pub fn public_form(&self, announced: &str) -> String {
        match announced.parse::<SocketAddr>() {
            Ok(at) if at.ip() == self.ip || at.ip().is_unspecified() => self.address(at.port()),
            _ => announced.into(),
        }
    }
}

/// The addresses that another machine could reach, in the kernel's order.
fn interface_addresses() -> Vec<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    let running = interfaces.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_RUNNING));
    let ip = |address: nix::sys::socket::SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip()).filter(|ip| !ip.is_link_local());
        let v6 =
            address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        v4.map(IpAddr::from).or(v6.map(IpAddr::from))
    };
    running.filter_map(|entry| ip(entry.address?)).filter(|ip| !ip.is_loopback()).collect()
}

/// Asks the kernel rather than connecting, since some workers serve only their first connection.
pub fn is_listening(port: u16) -> bool {
    let mut sockets = [tcp(), tcp6()].into_iter().flatten().flatten();
    sockets.any(|socket| socket.state == TcpState::Listen && socket.local_address.port() == port)
}
