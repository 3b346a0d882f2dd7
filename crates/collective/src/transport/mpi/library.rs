//! The few calls of Open MPI that we make. `libmpi.so.40` has one interface from 3.0 to 5.0.
#![allow(unsafe_code, reason = "calls a C library that is loaded at run time")]

use std::ffi::{OsStr, c_int, c_void};
use std::path::Path;
use std::{io, mem, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use podrun_rendezvous::MPI_LIBRARY;

use crate::buffer::Buffer;

const RTLD_NOLOAD: c_int = 4;
const THREAD_MULTIPLE: c_int = 3;
const ANY_SOURCE: c_int = -1;
const TAG: c_int = 0;

/// A pointer to one of the library's objects.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(*mut c_void);

// SAFETY: the library takes its handles from any thread.
unsafe impl Send for Handle {}

const NULL: Handle = Handle(ptr::null_mut());

#[derive(Default)]
#[repr(C)]
struct MpiStatus {
    source: c_int,
    tag: c_int,
    error: c_int,
    is_cancelled: c_int,
    bytes: usize,
}

type Transfer =
    unsafe extern "C" fn(*mut u8, c_int, Handle, c_int, c_int, Handle, *mut Handle) -> c_int;
type Test = unsafe extern "C" fn(*mut Handle, *mut c_int, *mut MpiStatus) -> c_int;
type Delete = extern "C" fn(Handle, c_int, *mut c_void, *mut c_void) -> c_int;

/// A communicator of our own, so that the program's messages and ours never meet.
pub(super) struct Communicator {
    library: &'static Library,
    handle: Handle,
    byte: Handle,
    start_send: Transfer,
    start_receive: Transfer,
    test: Test,
}

/// A transfer that has begun. Unless it has completed, its memory is never freed.
pub(super) struct Pending<T> {
    request: Handle,
    memory: mem::ManuallyDrop<T>,
}

/// Calls the library's function `$name`, whose signature is that of the arguments.
macro_rules! call {
    ($library:expr, $name:literal $(, $argument:expr => $type:ty)*) => {
        symbol::<unsafe extern "C" fn($($type),*) -> c_int>($library, $name)
            .and_then(|function| check($name, function($($argument),*)))
    };
}

/// # Safety
/// `T` is a pointer of the symbol's type.
unsafe fn symbol<T: Copy>(library: &Library, name: &str) -> io::Result<T> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { library.get::<T>(name.as_bytes()) }.map(|symbol| *symbol).map_err(io::Error::other)
}

fn check(name: &str, code: c_int) -> io::Result<()> {
    (code == 0).then_some(()).ok_or_else(|| io::Error::other(format!("{name} gave error {code}")))
}

fn load(path: Option<&Path>) -> io::Result<&'static Library> {
    // SAFETY: it is Open MPI, whose initialisers may run at any time. Its plug-ins need it global.
    let open =
        |name: &OsStr, flags| unsafe { Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL | flags) };
    // Prefer a library that the program has loaded, since two in one process would clash.
    let library = open(MPI_LIBRARY.as_ref(), RTLD_NOLOAD)
        .or_else(|_| open(path.map_or(MPI_LIBRARY.as_ref(), Path::as_os_str), 0))
        .map_err(|error| io::Error::other(format!("{error}; put its folder in LD_LIBRARY_PATH")))?;
    Ok(Box::leak(Box::new(library)))
}

extern "C" fn at_exit(status: c_int, library: *mut c_void) {
    // Finalizing waits for all ranks, so a failing process skips it and is noticed at once.
    if status == 0 && super::may_finalize() {
        // SAFETY: `start` passed the library, which lives for ever. The signatures are MPI's.
        unsafe {
            let (library, mut is_done) = (&*library.cast::<Library>(), 0);
            let asked = call!(library, "MPI_Finalized", &mut is_done => *mut c_int);
            if asked.is_ok() && is_done == 0 {
                let _ = call!(library, "MPI_Finalize");
            }
        }
    }
}

extern "C" fn at_finalize(_: Handle, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
    super::leave();
    0
}

impl Communicator {
    /// Initialises MPI unless the program has. It waits for all ranks.
    pub fn start(path: Option<&Path>) -> io::Result<Self> {
        let library = load(path)?;
        // SAFETY: each symbol has the type that `mpi.h` or glibc gives it, and each pointer is to a
        // live local, or null where that is allowed.
        unsafe {
            let (mut is_ready, mut level, mut key, mut handle) = (0, 0, 0, NULL);
            let nothing = ptr::null_mut::<c_void>();
            call!(library, "MPI_Initialized", &mut is_ready => *mut c_int)?;
            if is_ready == 0 {
                call!(library, "MPI_Init_thread", nothing => *mut c_void, nothing => *mut c_void,
                    THREAD_MULTIPLE => c_int, &mut level => *mut c_int)?;
                call!(&Library::this(), "on_exit", at_exit => extern "C" fn(c_int, *mut c_void),
                    library => *const Library)?;
            }
            let object = |name| symbol::<Handle>(library, name);
            call!(library, "MPI_Comm_dup", object("ompi_mpi_comm_world")? => Handle,
                &mut handle => *mut Handle)?;
            call!(library, "MPI_Comm_set_errhandler", handle => Handle,
                object("ompi_mpi_errors_return")? => Handle)?;
            // MPI deletes the attributes of this communicator first of all when it is finalized.
            call!(library, "MPI_Comm_create_keyval",
                symbol(library, "OMPI_C_MPI_COMM_NULL_COPY_FN")? => *mut c_void,
                at_finalize => Delete, &mut key => *mut c_int, nothing => *mut c_void)?;
            call!(library, "MPI_Comm_set_attr", object("ompi_mpi_comm_self")? => Handle,
                key => c_int, nothing => *mut c_void)?;
            Ok(Self {
                library,
                handle,
                byte: object("ompi_mpi_byte")?,
                start_send: symbol(library, "MPI_Isend")?,
                start_receive: symbol(library, "MPI_Irecv")?,
                test: symbol(library, "MPI_Test")?,
            })
        }
    }

    /// This process's rank, and how many there are.
    pub fn rank_and_size(&self) -> io::Result<(usize, usize)> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the signatures are MPI's, and the pointers are to live locals.
        unsafe {
            call!(self.library, "MPI_Comm_rank", self.handle => Handle, &mut rank => *mut c_int)?;
            call!(self.library, "MPI_Comm_size", self.handle => Handle, &mut size => *mut c_int)?;
        }
        Ok((rank as usize, size as usize))
    }

    /// Whether MPI allows threads. A program that initialises MPI itself may have asked for less.
    pub fn allows_threads(&self) -> io::Result<bool> {
        let mut level = 0;
        // SAFETY: the signature is MPI's, and the pointer is to a live local.
        unsafe { call!(self.library, "MPI_Query_thread", &mut level => *mut c_int)? };
        Ok(level == THREAD_MULTIPLE)
    }

    /// Concatenates all ranks' `own`, which must have the same length on all.
    pub fn all_gather(&self, own: &[u8]) -> io::Result<Vec<u8>> {
        let (mut all, len) = (vec![0; own.len() * self.rank_and_size()?.1], own.len() as c_int);
        // SAFETY: the signature is MPI's, and `all` has room for every rank.
        unsafe {
            call!(self.library, "MPI_Allgather", own.as_ptr() => *const u8, len => c_int, self.byte => Handle,
                all.as_mut_ptr() => *mut u8, len => c_int, self.byte => Handle, self.handle => Handle)?;
        }
        Ok(all)
    }

    pub fn send(&self, rank: usize, frame: Buffer) -> io::Result<Pending<Buffer>> {
        let (start, len) =
            (frame.values::<u8>().as_ptr().cast_mut(), frame.values::<u8>().len() as c_int);
        let mut pending = Pending { request: NULL, memory: mem::ManuallyDrop::new(frame) };
        // SAFETY: a send only reads, and the frame stays as it is until the request has completed.
        let code = unsafe {
            let (send, request) = (self.start_send, &mut pending.request);
            send(start, len, self.byte, rank as c_int, TAG, self.handle, request)
        };
        check("MPI_Isend", code).map(|()| pending)
    }

    /// Posts a receive from any rank.
    pub fn receive(&self, mut buffer: Vec<u8>) -> io::Result<Pending<Vec<u8>>> {
        let (start, len) = (buffer.as_mut_ptr(), buffer.len() as c_int);
        let mut pending = Pending { request: NULL, memory: mem::ManuallyDrop::new(buffer) };
        // SAFETY: nothing else uses or frees the buffer until the request has completed.
        let code = unsafe {
            let (receive, request) = (self.start_receive, &mut pending.request);
            receive(start, len, self.byte, ANY_SOURCE, TAG, self.handle, request)
        };
        check("MPI_Irecv", code).map(|()| pending)
    }

    /// Returns a completed transfer's memory, and for a receive the sender and the length.
    pub fn test<T>(&self, slot: &mut Option<Pending<T>>) -> io::Result<Option<(T, usize, usize)>> {
        let Some(pending) = slot else { return Ok(None) };
        let (mut is_done, mut status) = (0, MpiStatus::default());
        // SAFETY: the request is ours, and the other pointers are to live locals.
        check("MPI_Test", unsafe { (self.test)(&mut pending.request, &mut is_done, &mut status) })?;
        let memory =
            slot.take_if(|_| is_done != 0).map(|done| mem::ManuallyDrop::into_inner(done.memory));
        Ok(memory.map(|memory| (memory, status.source as usize, status.bytes)))
    }

    pub fn cancel(&self, mut pending: Pending<Vec<u8>>) {
        // SAFETY: the signatures are MPI's, the request is ours, and its buffer is never freed.
        let _ = unsafe {
            call!(self.library, "MPI_Cancel", &mut pending.request => *mut Handle).and_then(
                |()| call!(self.library, "MPI_Request_free", &mut pending.request => *mut Handle),
            )
        };
    }
}
