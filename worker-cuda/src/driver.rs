//! The part of the CUDA driver that the worker uses, and its only `unsafe` code.
//!
//! Nothing here is ever freed: the worker allocates at start and at registration, and nothing
//! unregisters a model. So every handle stays valid, and queued work cannot outlive its memory.
//! cudarc's safe layer would order all work on the one arena, and so keep loads from overlapping
//! Infers.

#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString},
    ptr,
};

use bytemuck::NoUninit;
use cudarc::driver::{DriverError, result, sys};

/// Where the device finds memory: its own, or pinned memory on the host.
pub type Address = u64;

/// A call that the driver refused.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call} failed with {}", describe(*.cause))]
pub struct Error {
    call: &'static str,
    cause: DriverError,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        self.cause.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY
    }

    pub fn is_no_device(&self) -> bool {
        self.cause.0 == sys::CUresult::CUDA_ERROR_NO_DEVICE
    }
}

fn describe(cause: DriverError) -> String {
    match (cause.error_name(), cause.error_string()) {
        (Ok(name), Ok(text)) => format!("{} ({})", name.to_string_lossy(), text.to_string_lossy()),
        _ => format!("CUDA error {}", cause.0 as u32),
    }
}

fn failed(call: &'static str) -> impl Fn(DriverError) -> Error {
    move |cause| Error { call, cause }
}

/// Calls the driver, and names the function in any error.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        // SAFETY: handles come from the driver and are never destroyed, and every pointer is to a
        // live value of the type that the function takes.
        unsafe { sys::$function($($argument),*) }.result().map_err(failed(stringify!($function)))
    };
}

/// A driver's handle.
#[derive(Debug)]
struct Handle<T>(*mut T);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}
// SAFETY: the driver takes its handles from any thread. Graphs alone must not be used by two at
// once, and launching one takes `&mut`.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

fn create<T>(make: impl FnOnce(&mut *mut T) -> Result<()>) -> Result<Handle<T>> {
    let mut handle = ptr::null_mut();
    make(&mut handle).map(|()| Handle(handle))
}

/// Proof that libcuda is there; cudarc panics on any call without it.
#[derive(Clone, Copy, Debug)]
pub struct Driver(());

impl Driver {
    pub fn find() -> Option<Self> {
        // SAFETY: this only loads the driver's library.
        unsafe { sys::is_culib_present() }.then_some(Self(()))
    }

    /// The newest CUDA that it supports, as (major, minor).
    pub fn version(self) -> Result<(i32, i32)> {
        let mut version = 0;
        call!(cuDriverGetVersion(&mut version)).map(|()| (version / 1000, version % 1000 / 10))
    }

    /// Initialises the driver, and counts the GPUs.
    pub fn start(self) -> Result<u32> {
        let mut count = 0;
        call!(cuInit(0))?;
        call!(cuDeviceGetCount(&mut count)).map(|()| count as u32)
    }

    /// Opens a GPU, and enters its context.
    pub fn open(self, ordinal: u32) -> Result<Context> {
        let mut device = 0;
        call!(cuDeviceGet(&mut device, ordinal as i32))?;
        let handle = create(|context| call!(cuDevicePrimaryCtxRetain(context, device)))?;
        let context = Context { handle, device };
        context.enter().map(|()| context)
    }
}

/// One GPU. A thread must [`enter`](Self::enter) it before using it, or what was made from it.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    handle: Handle<sys::CUctx_st>,
    device: sys::CUdevice,
}

impl Context {
    pub fn enter(self) -> Result<()> {
        call!(cuCtxSetCurrent(self.handle.0))
    }

    pub fn name(self) -> Result<String> {
        result::device::get_name(self.device).map_err(failed("cuDeviceGetName"))
    }

    /// Spelled as NVML and nvidia-smi spell it.
    pub fn uuid(self) -> Result<String> {
        let uuid = result::device::get_uuid(self.device).map_err(failed("cuDeviceGetUuid"))?;
        let hex = format!("{:032x}", u128::from_be_bytes(bytemuck::cast(uuid.bytes)));
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &hex[group]);
        Ok(format!("GPU-{}", groups.join("-")))
    }

    pub fn pci_address(self) -> Result<String> {
        let mut text = [0u8; 32];
        call!(cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), text.len() as i32, self.device))?;
        Ok(text.into_iter().take_while(|&byte| byte != 0).map(char::from).collect())
    }

    pub fn nominal_clock_mhz(self) -> Result<u32> {
        let (mut khz, clock) = (0, sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE);
        call!(cuDeviceGetAttribute(&mut khz, clock, self.device)).map(|()| khz as u32 / 1000)
    }

    /// Free and total bytes.
    pub fn memory(self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        call!(cuMemGetInfo_v2(&mut free, &mut total)).map(|()| (free as u64, total as u64))
    }

    pub fn allocate(self, bytes: u64) -> Result<Address> {
        let mut address = 0;
        call!(cuMemAlloc_v2(&mut address, bytes as usize)).map(|()| address)
    }

    /// Copies `contents` into new host memory that every GPU can reach.
    pub fn pin(self, contents: &[u8]) -> Result<Pinned> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        let start = create(|start| call!(cuMemHostAlloc(start, contents.len(), flags)))?;
        let mut pinned = Pinned { start: Handle(start.0.cast()), bytes: contents.len() };
        pinned.write(contents);
        Ok(pinned)
    }

    pub fn stream(self) -> Result<Stream> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        create(|stream| call!(cuStreamCreate(stream, flags))).map(Stream)
    }

    /// An event that is only timed, or waited for by a stream.
    pub fn event(self) -> Result<Event> {
        create(|event| call!(cuEventCreate(event, 0))).map(Event)
    }

    /// An event that a thread can also wait for, without spinning.
    pub fn waking_event(self) -> Result<Event> {
        let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        create(|event| call!(cuEventCreate(event, flags))).map(Event)
    }

    pub fn compile(self, ptx: &str) -> Result<Module> {
        let ptx = CString::new(ptx).unwrap_or_default();
        create(|module| call!(cuModuleLoadData(module, ptx.as_ptr().cast()))).map(Module)
    }
}

#[derive(Debug)]
pub struct Module(Handle<sys::CUmod_st>);

impl Module {
    pub fn function(&self, name: &CStr) -> Result<Function> {
        create(|found| call!(cuModuleGetFunction(found, self.0.0, name.as_ptr()))).map(Function)
    }
}

/// Page-locked host memory. No reference into it is ever made, since a GPU may be using it.
#[derive(Debug)]
pub struct Pinned {
    start: Handle<u8>,
    bytes: usize,
}

impl Pinned {
    /// With unified addressing, a GPU uses the host's own address.
    pub fn address(&self) -> Address {
        self.start.0.expose_provenance() as Address
    }

    pub fn len(&self) -> usize {
        self.bytes
    }

    /// Overwrites the start.
    pub fn write(&mut self, contents: &[u8]) {
        assert!(contents.len() <= self.bytes);
        // SAFETY: it fits, and `contents` cannot be a reference into pinned memory.
        unsafe { ptr::copy_nonoverlapping(contents.as_ptr(), self.start.0, contents.len()) }
    }

    /// Fills `contents` from the start. This does not wait for work that writes here.
    pub fn read(&self, contents: &mut [u8]) {
        assert!(contents.len() <= self.bytes);
        // SAFETY: as in `write`; and all of it was initialised when it was pinned.
        unsafe { ptr::copy_nonoverlapping(self.start.0, contents.as_mut_ptr(), contents.len()) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Function(Handle<sys::CUfunc_st>);

#[derive(Debug)]
pub struct Graph(Handle<sys::CUgraphExec_st>);

#[derive(Debug)]
pub struct Event(Handle<sys::CUevent_st>);

impl Event {
    pub fn wait(&self) -> Result<()> {
        call!(cuEventSynchronize(self.0.0))
    }

    /// Both must have happened.
    pub fn ns_since(&self, earlier: &Self) -> Result<u64> {
        let mut ms = 0.0;
        call!(cuEventElapsedTime(&mut ms, earlier.0.0, self.0.0))?;
        Ok((f64::from(ms) * 1e6) as u64)
    }
}

/// A queue of work on one GPU. No method waits for the work.
#[derive(Debug)]
pub struct Stream(Handle<sys::CUstream_st>);

impl Stream {
    pub fn record(&self, event: &Event) -> Result<()> {
        call!(cuEventRecord(event.0.0, self.0.0))
    }

    /// Holds later work back until `event` has happened.
    pub fn follow(&self, event: &Event) -> Result<()> {
        call!(cuStreamWaitEvent(self.0.0, event.0.0, 0))
    }

    pub fn upload(&self, from: &Pinned, part: std::ops::Range<usize>, to: Address) -> Result<()> {
        assert!(part.end <= from.bytes);
        let start = from.start.0.wrapping_add(part.start);
        call!(cuMemcpyHtoDAsync_v2(to, start.cast(), part.len(), self.0.0))
    }

    pub fn fill(&self, at: Address, bytes: u64, word: u32) -> Result<()> {
        call!(cuMemsetD32Async(at, word, bytes as usize / 4, self.0.0))
    }

    /// `args` must be the one struct that the kernel takes; `kernels` pairs them up.
    pub fn launch(
        &self,
        function: Function,
        [x, y, z]: [u32; 3],
        threads: u32,
        args: &impl NoUninit,
    ) -> Result<()> {
        let mut parameters = [ptr::from_ref(args).cast_mut().cast()];
        let (parameters, extra) = (parameters.as_mut_ptr(), ptr::null_mut());
        call!(cuLaunchKernel(function.0.0, x, y, z, threads, 1, 1, 0, self.0.0, parameters, extra))
    }

    /// Records what `enqueue` puts on this stream, without running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        call!(cuStreamBeginCapture_v2(self.0.0, mode))?;
        let enqueued = enqueue();
        let graph = create(|graph| call!(cuStreamEndCapture(self.0.0, graph)));
        let graph = enqueued.and(graph)?;
        create(|runnable| call!(cuGraphInstantiateWithFlags(runnable, graph.0, 0))).map(Graph)
    }

    pub fn replay(&self, graph: &mut Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.0.0, self.0.0))
    }
}
