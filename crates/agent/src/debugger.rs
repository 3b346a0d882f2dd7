//! Lets any instance's debugger ask for the user's input.
//!
//! A debugger connects, and sends its instance's number on a line. It gets one byte when its turn
//! has come. Each byte that it then sends asks for more input. To close the stream ends its turn.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use podrun_layout::Instance;
use podrun_process::user_socket::{self, is_same_user};
use podrun_protocol::{AgentEvent, DebuggerEvent, Link};

const MAX_NUMBER_BYTES: u64 = 16;
const POLL: Duration = Duration::from_millis(10);

#[derive(Clone)]
pub(crate) struct Debuggers {
    /// The socket's name.
    pub socket: String,
    streams: Arc<Mutex<HashMap<Instance, Arc<UnixStream>>>>,
}

impl Debuggers {
    /// The variable that tells `podrun_hooks` the socket's name.
    pub const VARIABLE: &str = "PODRUN_DEBUGGER";

    pub fn listen(link: Link) -> io::Result<Self> {
        let (listener, socket) = user_socket::listen("debugger")?;
        let debuggers = Self { socket, streams: Arc::default() };
        let shared = debuggers.clone();
        thread::Builder::new().spawn(move || {
            for stream in listener.incoming().map_while(Result::ok).filter(is_same_user) {
                let (shared, link) = (shared.clone(), link.clone());
                let _ = thread::Builder::new().spawn(move || shared.serve(Arc::new(stream), &link));
            }
        })?;
        Ok(debuggers)
    }

    fn streams(&self) -> MutexGuard<'_, HashMap<Instance, Arc<UnixStream>>> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, stream: Arc<UnixStream>, link: &Link) -> Option<()> {
        let (mut reader, mut number) = (BufReader::new(&*stream), String::new());
        (&mut reader).take(MAX_NUMBER_BYTES).read_line(&mut number).ok()?;
        let instance = Instance(number.trim().parse().ok()?);
        // The instance's last turn may not be over yet, or a loader's worker be at a prompt.
        while !Arc::ptr_eq(self.streams().entry(instance).or_insert(Arc::clone(&stream)), &stream) {
            thread::sleep(POLL);
        }
        let tell = |event| drop(link.send(&AgentEvent::Debugger(instance, event)));
        tell(DebuggerEvent::WantsTurn);
        reader.bytes().map_while(Result::ok).for_each(|_| tell(DebuggerEvent::WantsInput));
        let mut streams = self.streams();
        tell(DebuggerEvent::EndsTurn);
        streams.remove(&instance).map(drop)
    }

    /// Empty `bytes` are the end of the input.
    pub fn send(&self, instance: Instance, bytes: &[u8]) {
        if let Some(stream) = self.streams().get(&instance) {
            let _ = if bytes.is_empty() {
                stream.shutdown(Shutdown::Write)
            } else {
                (&**stream).write_all(bytes)
            };
        }
    }
}
