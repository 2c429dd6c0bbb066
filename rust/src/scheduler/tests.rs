//! The scheduler on an executable that the test holds and releases, so that nothing sleeps.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use super::{Input, Lane, Limits, Operands, Overflow, Request, Signal, Terms};
use crate::backends::{Executable, Load};
use crate::error::{Error, Result};
use crate::plan::Plan;
use crate::sync::Mutex;
use crate::tensor::{DType, TensorRef, TensorSpec, Tensors};

const PATIENCE: Duration = Duration::from_secs(20);
const PANIC: u8 = 255;
static BYTE: [TensorSpec; 1] =
    [TensorSpec { name: String::new(), dtype: DType::U8, shape: None, quantization: None }];

/// Echoes its one byte, after telling the test and getting its leave.
struct Echo {
    started: Sender<u8>,
    leave: Arc<Mutex<Receiver<()>>>,
}

impl Executable for Echo {
    fn inputs(&self) -> &[TensorSpec] {
        &BYTE
    }

    fn outputs(&self) -> &[TensorSpec] {
        &[]
    }

    fn execute(&self, inputs: &[TensorRef], _: Load) -> Result<Tensors> {
        assert_ne!(inputs[0].bytes[0], PANIC, "asked to panic");
        self.started.send(inputs[0].bytes[0]).unwrap();
        self.leave.lock().recv().ok();
        Ok([inputs[0].to_tensor()?].into())
    }
}

/// Two lanes on one device, what reaches it, and a sender whose drop lets every run return.
fn device(name: &'static str, workers: usize) -> ([Lane; 2], Receiver<u8>, Sender<()>) {
    let ((started, arrivals), (release, leave)) = (channel(), channel());
    let leave = Arc::new(Mutex::new(leave));
    let limits = Limits { max_queue: 2, workers: Some(workers), threads: None };
    let open = |_| {
        Lane::open(
            Plan::for_test(name, Echo { started: started.clone(), leave: leave.clone() }),
            limits,
        )
    };
    (std::array::from_fn(open), arrivals, release)
}

fn submit(
    lane: &Lane,
    byte: u8,
    deadline: Option<Instant>,
    overflow: Overflow,
) -> Result<Arc<Request>> {
    let tensor = TensorRef { dtype: DType::U8, shape: &[], bytes: &[byte] }.to_tensor()?;
    lane.submit(
        Operands { inputs: [Input::Copied(tensor)].into(), out: Vec::new() },
        Terms { deadline, priority: 0, overflow, variables: None },
    )
}

fn send(lane: &Lane, byte: u8) -> Arc<Request> {
    submit(lane, byte, None, Overflow::Wait).unwrap()
}

fn settled(signal: &Signal) {
    assert!(signal.wait(PATIENCE, false), "never settled");
}

fn answer(request: &Request) -> Result<u8> {
    settled(request.promise.signal());
    request.promise.take().unwrap().map(|outputs| outputs[0].view().bytes[0])
}

#[test]
fn lanes_take_turns_and_keep_their_own_order() {
    let ([first, second], arrivals, release) = device("turns", 1);
    send(&first, 0);
    assert_eq!(arrivals.recv(), Ok(0));
    for (lane, byte) in [(&first, 1), (&first, 2), (&second, 11), (&second, 12), (&second, 13)] {
        send(lane, byte);
    }
    drop(release);
    assert_eq!(arrivals.iter().take(5).collect::<Vec<_>>(), [11, 1, 12, 2, 13]);
}

#[test]
fn an_aborted_request_frees_its_place_and_never_runs() {
    let ([lane, _], arrivals, release) = device("abort", 1);
    send(&lane, 0);
    arrivals.recv().unwrap();
    let (cancelled, expired) =
        (send(&lane, 1), submit(&lane, 2, Some(Instant::now()), Overflow::Wait).unwrap());
    assert!(matches!(answer(&expired), Err(Error::Timeout)));
    submit(&lane, 3, None, Overflow::Reject).unwrap();
    assert!(matches!(
        submit(&lane, 4, None, Overflow::Reject),
        Err(Error::Overloaded { limit: 2 })
    ));
    assert!(cancelled.abort(Error::Cancelled));
    let last = submit(&lane, 5, None, Overflow::Reject).unwrap();
    drop(release);
    assert_eq!(answer(&last).unwrap(), 5);
    assert_eq!(arrivals.try_iter().collect::<Vec<_>>(), [3, 5]);
}

#[test]
fn a_model_is_freed_only_after_its_last_request() {
    let ([lane, _], arrivals, release) = device("close", 1);
    let (running, queued) = (send(&lane, 1), send(&lane, 2));
    arrivals.recv().unwrap();
    lane.close();
    assert!(matches!(submit(&lane, 3, None, Overflow::Wait), Err(Error::Closed(_))));
    lane.abort_queued();
    assert!(matches!(answer(&queued), Err(Error::Closed(_))));
    assert!(!lane.freed.signal().is_settled());
    drop(release);
    settled(lane.freed.signal());
    assert!(running.promise.signal().is_settled());
    assert_eq!(answer(&running).unwrap(), 1);
}

#[test]
fn a_run_that_was_expected_to_be_brief_does_not_hold_up_the_next() {
    let ([lane, _], arrivals, release) = device("misjudged", 2);
    for _ in 0..200 {
        let pair = [send(&lane, 0), send(&lane, 0)];
        pair.iter().for_each(|_| release.send(()).unwrap());
        pair.iter().for_each(|request| assert_eq!(answer(request).unwrap(), 0));
    }
    assert_eq!(arrivals.try_iter().count(), 400);
    for byte in [1, 2] {
        send(&lane, byte);
        assert_eq!(arrivals.recv_timeout(PATIENCE), Ok(byte));
    }
}

#[test]
fn a_panic_fails_one_request_and_spares_the_worker() {
    let ([lane, _], _arrivals, release) = device("panic", 1);
    drop(release);
    assert!(answer(&send(&lane, PANIC)).unwrap_err().to_string().contains("asked to panic"));
    assert_eq!(answer(&send(&lane, 7)).unwrap(), 7);
}
