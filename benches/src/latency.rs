//! A loopback proxy that adds latency. It uses threads, since tokio's timer ticks once a
//! millisecond.

use std::io::{Read, Write, copy};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::channel;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

/// Returns an address that leads to `server`, and adds `delay` to each round trip.
pub fn proxy(server: &str, delay: Duration) -> String {
    let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.to_owned());
    let address = listener.local_addr().unwrap().to_string();
    spawn(move || {
        for client in listener.incoming() {
            connect(client.unwrap(), TcpStream::connect(&server).unwrap(), delay);
        }
    });
    address
}

fn connect(mut client: TcpStream, mut server: TcpStream, delay: Duration) {
    let [mut to_client, mut to_server] = [&client, &server].map(|socket| {
        socket.set_nodelay(true).unwrap();
        socket.try_clone().unwrap()
    });
    let (sender, chunks) = channel::<(Instant, Vec<u8>)>();
    spawn(move || copy(&mut server, &mut to_client));
    spawn(move || {
        let mut buffer = vec![0; 1 << 18];
        while let Ok(length @ 1..) = client.read(&mut buffer) {
            sender.send((Instant::now() + delay, buffer[..length].to_vec())).ok();
        }
    });
    spawn(move || {
        for (due, chunk) in chunks {
            sleep(due.saturating_duration_since(Instant::now()));
            to_server.write_all(&chunk).ok();
        }
        to_server.shutdown(Shutdown::Both)
    });
}
