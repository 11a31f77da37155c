//! Carries the engine's typed actions to workers and their results back.

#[cfg(feature = "http")]
mod http;
mod tcp;
mod wake;
mod wire;

use std::task::Waker;

use clockwork_io::Clock;
use tcp::TcpLinks;
#[cfg(feature = "sim")]
pub(crate) use wire::Wire;

use crate::{Endpoint, Policy, StartError, builder::Settings, engine::Engine, session::Session};

/// A run's workers are all of one kind.
pub(crate) enum Links {
    Tcp(TcpLinks),
    #[cfg(feature = "http")]
    Http(http::HttpLinks),
}

#[cfg_attr(not(feature = "http"), allow(unused_variables))]
impl Links {
    /// Servers may be asked for their models, which then join the settings.
    pub async fn open(
        workers: Vec<Endpoint>,
        settings: &mut Settings,
        clock: Clock,
    ) -> Result<Self, StartError> {
        #[cfg(feature = "http")]
        if settings.is_for_servers {
            return http::HttpLinks::open(&workers, settings, clock).await.map(Self::Http);
        }
        Ok(Self::Tcp(TcpLinks::new(workers, clock)))
    }

    /// Reads the clock, and sets the engine's by it.
    #[inline]
    pub fn sync(&self, engine: &mut Engine) {
        match self {
            Self::Tcp(links) => links.sync(engine),
            #[cfg(feature = "http")]
            Self::Http(links) => links.sync(engine),
        }
    }

    #[inline]
    pub fn receive<P: Policy>(&mut self, session: &mut Session<P>, task: &Waker) {
        match self {
            Self::Tcp(links) => links.receive(session, task),
            #[cfg(feature = "http")]
            Self::Http(links) => links.receive(session, task),
        }
    }

    /// Returns whether nothing is left waiting to be written.
    #[inline]
    pub fn send(&mut self, engine: &mut Engine, task: &Waker) -> bool {
        match self {
            Self::Tcp(links) => links.send(engine),
            #[cfg(feature = "http")]
            Self::Http(links) => {
                links.send(engine, task);
                true
            }
        }
    }
}
