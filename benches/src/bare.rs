//! The baselines: bare sockets and frames that were encoded once, with no books and no statistics.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

use bytes::{Buf, BufMut};
use clockwork_proto::*;
use mio::{Events, Interest, Poll, Token};

const READ_BYTES: usize = 1 << 20;

/// A message as the bytes of its frame.
pub fn frame(message: &impl Message) -> Vec<u8> {
    let (mut queue, mut bytes) = (FrameQueue::new(), Vec::new());
    queue.push(message, ClockSync::new().stamp(0)).expect("it is small");
    bytes.put(queue);
    bytes
}

/// Finds the frames in a stream without decoding them or keeping their bodies.
#[derive(Default)]
pub struct Splitter {
    partial: Vec<u8>,
    body_left: usize,
    whole: (u64, usize),
}

impl Splitter {
    /// Calls `each` with the type, header and body length of every frame that `bytes` completes.
    pub fn feed(&mut self, bytes: &[u8], mut each: impl FnMut(u64, &[u8], usize)) {
        let joined;
        let mut bytes = bytes;
        if self.body_left > 0 {
            let skipped = self.body_left.min(bytes.len());
            (self.body_left, bytes) = (self.body_left - skipped, &bytes[skipped..]);
            if self.body_left > 0 {
                return;
            }
            each(self.whole.0, &std::mem::take(&mut self.partial), self.whole.1);
        }
        if !self.partial.is_empty() {
            joined = [&std::mem::take(&mut self.partial), bytes].concat();
            bytes = &joined;
        }
        while let Some(mut words) = bytes.get(..PREAMBLE_BYTES) {
            let (header_len, body_len, message_type) =
                (words.get_u64_le() as usize, words.get_u64_le() as usize, words.get_u64_le());
            let Some((header, rest)) = bytes[PREAMBLE_BYTES..].split_at_checked(header_len) else {
                break;
            };
            let Some(next) = rest.get(body_len..) else {
                (self.partial, self.body_left, self.whole) =
                    (header.to_vec(), body_len - rest.len(), (message_type, body_len));
                return;
            };
            each(message_type, header, body_len);
            bytes = next;
        }
        self.partial = bytes.to_vec();
    }
}

/// Blocking connections, with one poller over all of them.
pub struct Connections {
    links: Vec<(TcpStream, Splitter)>,
    poll: Poll,
    events: Events,
    chunk: Vec<u8>,
}

impl Connections {
    /// Connects to each worker.
    pub fn open(workers: &[SocketAddr]) -> Self {
        clockwork_io::reserve_open_files(workers.len()).expect("enough files");
        let poll = Poll::new().expect("a poller");
        let connect = |(index, address)| {
            let stream = TcpStream::connect(address).expect("it listens");
            stream.set_nodelay(true).expect("it is TCP");
            if workers.len() > 1 {
                poll.registry()
                    .register(
                        &mut mio::unix::SourceFd(&stream.as_raw_fd()),
                        Token(index),
                        Interest::READABLE,
                    )
                    .expect("it registers");
            }
            (stream, Splitter::default())
        };
        let links = workers.iter().enumerate().map(connect).collect();
        Self { links, poll, events: Events::with_capacity(1024), chunk: vec![0; READ_BYTES] }
    }

    /// Writes the same bytes to every worker.
    pub fn send_all(&mut self, bytes: &[u8]) {
        self.links.iter_mut().for_each(|(stream, _)| stream.write_all(bytes).expect("it reads"));
    }

    /// Waits for results, and sends whatever `answer` adds for each result's type and header.
    fn turn(&mut self, mut answer: impl FnMut(u64, &[u8], &mut Vec<u8>, &mut TcpStream)) {
        let is_alone = self.links.len() == 1;
        if !is_alone {
            self.poll.poll(&mut self.events, Some(Duration::from_secs(10))).expect("it polls");
        }
        let (mut output, chunk) = (Vec::new(), aligned(&mut self.chunk));
        for index in self.events.iter().map(|event| event.token().0).chain(is_alone.then_some(0)) {
            let (stream, splitter) = &mut self.links[index];
            let flags = if is_alone {
                nix::sys::socket::MsgFlags::empty()
            } else {
                nix::sys::socket::MsgFlags::MSG_DONTWAIT
            };
            let received = nix::sys::socket::recv(stream.as_raw_fd(), chunk, flags);
            assert_ne!(received, Ok(0), "a worker hung up");
            let count = received.unwrap_or(0);
            splitter.feed(&chunk[..count], |message_type, header, _| {
                answer(message_type, header, &mut output, stream)
            });
            stream.write_all(&output).expect("it reads");
            output.clear();
        }
    }

    /// Sends one action to every worker, and times it until the last result.
    pub fn step(&mut self, action: &[u8]) -> Duration {
        let (began, mut left) = (Instant::now(), self.links.len());
        self.send_all(action);
        while left > 0 {
            left -= self.collect();
        }
        began.elapsed()
    }

    /// Registers two copies of a model from id 1000, and loads the first on each GPU.
    pub fn prepare(&mut self, model: &str, gpus: u32) {
        let register = LoadModelFromDisk {
            model_id: 1000,
            model_path: model.into(),
            latest: u64::MAX,
            no_of_copies: 2,
            ..Default::default()
        };
        self.step(&frame(&Action::LoadModelFromDisk(register)));
        for gpu_id in 0..gpus {
            self.step(&frame(&Action::LoadWeights(LoadWeights {
                model_id: 1000,
                gpu_id,
                latest: u64::MAX,
                ..Default::default()
            })));
        }
    }

    /// The stress mix until `is_done`: two loads and two Infers out on each GPU, and an evict with
    /// each load. An action's id is its GPU, so a result says where to send the next. Returns how
    /// many results came.
    pub fn stress(
        &mut self,
        gpus: u32,
        input_bytes: usize,
        mut is_done: impl FnMut() -> bool,
    ) -> u64 {
        let frames = |gpu_id: u32| {
            let (action_id, latest) = (gpu_id as i32, u64::MAX);
            let load = frame(&Action::LoadWeights(LoadWeights {
                action_id,
                model_id: 1001,
                gpu_id,
                latest,
                ..Default::default()
            }));
            let evict = frame(&Action::EvictWeights(EvictWeights {
                action_id,
                model_id: 1001,
                gpu_id,
                earliest: 0,
                latest,
            }));
            ([load, evict].concat(), infer(gpu_id, input_bytes))
        };
        let frames: Vec<_> = (0..gpus).map(frames).collect();
        self.send_all(
            &frames
                .iter()
                .flat_map(|(load, infer)| [&load[..], load, infer, infer])
                .collect::<Vec<_>>()
                .concat(),
        );
        let mut results = 0;
        while !is_done() {
            self.turn(|message_type, header, output, stream| {
                results += 1;
                let (load, infer) = &frames[varint(&mut &header[1..]) as usize];
                match message_type {
                    102 => output.extend_from_slice(load),
                    103 if input_bytes > 0 => stream.write_all(infer).expect("it reads"),
                    103 => output.extend_from_slice(infer),
                    _ => assert_ne!(message_type, 100, "the baseline got an error"),
                }
            });
        }
        results
    }

    /// Waits for at least one result, and says how many came. None may be an error.
    pub fn collect(&mut self) -> usize {
        let mut results = 0;
        while results == 0 {
            self.turn(|message_type, _, _, _| {
                assert_ne!(message_type, 100, "the baseline got an error");
                results += 1;
            });
        }
        results
    }
}

/// An Infer of the model that [`Connections::prepare`] loads.
pub fn infer(gpu_id: u32, input_bytes: usize) -> Vec<u8> {
    let input = vec![1; input_bytes].into();
    frame(&Action::Infer(Infer {
        action_id: gpu_id as i32,
        model_id: 1000,
        gpu_id,
        latest: u64::MAX,
        batch_size: 1,
        input,
        ..Default::default()
    }))
}

/// Takes one varint off the front.
pub fn varint(bytes: &mut &[u8]) -> u64 {
    let len = 1 + bytes.iter().take_while(|&&byte| byte >= 0x80).count();
    let digits = bytes.split_off(..len).expect("a whole varint");
    digits.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f))
}

/// From its first whole cache line on, where the kernel copies fastest.
pub(crate) fn aligned(buffer: &mut [u8]) -> &mut [u8] {
    let padding = buffer.as_ptr().align_offset(64);
    &mut buffer[padding..]
}

/// Reads until the socket is empty; false once the peer has gone.
pub(crate) fn drain(stream: &mut impl Read, chunk: &mut [u8], mut each: impl FnMut(&[u8])) -> bool {
    loop {
        match stream.read(chunk) {
            Ok(0) => return false,
            Ok(count) => {
                each(&chunk[..count]);
                if count < chunk.len() {
                    return true;
                }
            }
            Err(error) => return error.kind() == std::io::ErrorKind::WouldBlock,
        }
    }
}
