//! A server on loopback that answers as a test tells it to.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub struct Mock {
    /// The server's address, as `host:port`.
    pub address: String,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// Starts the server. `answer` is given each request's head and its connection.
    pub fn start(
        answer: impl Fn(&str, &mut TcpStream) -> std::io::Result<()> + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock =
            Self { address: listener.local_addr().unwrap().to_string(), heads: Arc::default() };
        let heads = mock.heads.clone();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let lines = BufReader::new(&client).lines().map_while(Result::ok);
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
                heads.lock().unwrap().push(head.clone());
                let _ = answer(&head, &mut client);
            }
        });
        mock
    }

    /// Returns the request line and the headers of each request so far.
    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }
}
