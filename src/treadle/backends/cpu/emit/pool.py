"""The thread pool's native half, as LLVM IR.

A loop's chunks are dealt out in one run of neighbours for each thread, so that a thread meets the same
data in loop after loop. A thread that has finished its own run takes from the others'. A job's fields are
read only after one of its chunks has been claimed, and the job cannot end until that chunk is reported.
"""

from __future__ import annotations

import ctypes

from treadle.backends.cpu.emit import watch
from treadle.backends.cpu.layouts import PoolHeader, Seat

_SPINS = 4000
"""How often a thread looks for news before it sleeps: some tens of microseconds to a few hundred."""
_NAP_MICROSECONDS = 50


def _fields(*names: str) -> str:
    return "\n  ".join(
        f"%{n}.at = getelementptr i8, ptr %pool, i64 {getattr(PoolHeader, n).offset}" for n in names
    )


def _seat(number: str, *names: str) -> str:
    lines = [f"%seat = getelementptr [{ctypes.sizeof(Seat)} x i8], ptr %pool, i32 {number}"]
    for name in names:
        offset = ctypes.sizeof(PoolHeader) + getattr(Seat, name).offset
        lines.append(f"%{name}.at = getelementptr i8, ptr %seat, i64 {offset}")
    return "\n  ".join(lines)


def _pause(triple: str) -> tuple[str, str]:
    """The declaration and the call of the processor's hint that a thread is spinning."""
    if triple.startswith("x86_64"):
        return "declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"
    if triple.startswith(("aarch64", "arm64")):
        return "declare void @llvm.aarch64.isb(i32)", "call void @llvm.aarch64.isb(i32 15)"
    return "", ""


def source(triple: str) -> str:
    declaration, pause = _pause(triple)
    return f"""
{declaration}
{watch.source(_fields("main_thread", "handler_now", "raising_handler"))}
; Runs chunks until none is left to claim, starting with the thread's own.
define internal void @drain(ptr %pool, i32 %worker) noinline nounwind {{
entry:
  {_fields("task", "frame", "threads", "unfinished")}
  %threads = load i32, ptr %threads.at
  br label %visit
visit:
  %owner = phi i32 [%worker, %entry], [%next, %leave]
  {_seat("%owner", "unclaimed", "end")}
  br label %look
look:
  %ran = phi i32 [0, %visit], [%ran.more, %count]
  %seen = load atomic i32, ptr %unclaimed.at monotonic, align 4
  %some = icmp sgt i32 %seen, 0
  br i1 %some, label %claim, label %spent
claim:
  %left = atomicrmw sub ptr %unclaimed.at, i32 1 acquire
  %won = icmp sgt i32 %left, 0
  br i1 %won, label %run, label %spent
run:
  %end = load i32, ptr %end.at
  %chunk = sub i32 %end, %left
  %task = load ptr, ptr %task.at
  %frame = load ptr, ptr %frame.at
  %skips = call i1 @treadle_poll(ptr %pool, ptr %frame, i32 %worker)
  br i1 %skips, label %count, label %perform
perform:
  call void %task(ptr %frame, i32 %chunk, i32 %worker)
  br label %count
count:
  %ran.more = add i32 %ran, 1
  br label %look
spent:
  %idle = icmp eq i32 %ran, 0
  br i1 %idle, label %leave, label %report
report:
  atomicrmw sub ptr %unfinished.at, i32 %ran release
  br label %leave
leave:
  %after = add i32 %owner, 1
  %wraps = icmp eq i32 %after, %threads
  %next = select i1 %wraps, i32 0, i32 %after
  %round = icmp eq i32 %next, %worker
  br i1 %round, label %done, label %visit
done:
  ret void
}}

; A worker's whole life. Whoever clears `asleep` for it owes it one release of its lock.
define void @treadle_work(ptr %pool, i32 %worker) nounwind {{
entry:
  {_fields("acquire", "generation")}
  {_seat("%worker", "lock", "asleep")}
  br label %work
work:
  %served = load atomic i32, ptr %generation.at acquire, align 4
  call void @drain(ptr %pool, i32 %worker)
  br label %spin
spin:
  %spins = phi i32 [0, %work], [%spins.more, %rest]
  %now = load atomic i32, ptr %generation.at monotonic, align 4
  %quiet = icmp eq i32 %now, %served
  br i1 %quiet, label %rest, label %work
rest:
  {pause}
  %spins.more = add i32 %spins, 1
  %patient = icmp ult i32 %spins, {_SPINS}
  br i1 %patient, label %spin, label %announce
announce:
  store atomic i32 1, ptr %asleep.at seq_cst, align 4
  %last = load atomic i32, ptr %generation.at seq_cst, align 4
  %still = icmp eq i32 %last, %served
  br i1 %still, label %sleep, label %retract
retract:
  %flag = atomicrmw xchg ptr %asleep.at, i32 0 seq_cst
  %owed = icmp eq i32 %flag, 0
  br i1 %owed, label %sleep, label %work
sleep:
  %acquire = load ptr, ptr %acquire.at
  %lock = load ptr, ptr %lock.at
  call i32 %acquire(ptr %lock, i64 -1, i32 0)
  br label %work
}}

define internal void @deal(ptr %pool, i32 %chunks) nounwind {{
entry:
  {_fields("threads")}
  %threads = load i32, ptr %threads.at
  br label %deal
deal:
  %owner = phi i32 [0, %entry], [%next, %deal]
  %begin = phi i32 [0, %entry], [%end, %deal]
  {_seat("%owner", "unclaimed", "end")}
  %next = add i32 %owner, 1
  %scaled = mul i32 %next, %chunks
  %end = udiv i32 %scaled, %threads
  %share = sub i32 %end, %begin
  store i32 %end, ptr %end.at
  store atomic i32 %share, ptr %unclaimed.at release, align 4
  %more = icmp ult i32 %next, %threads
  br i1 %more, label %deal, label %done
done:
  ret void
}}

; Wakes no more workers than there are chunks for.
define internal void @wake(ptr %pool, i32 %chunks) nounwind {{
entry:
  {_fields("release", "threads")}
  %threads = load i32, ptr %threads.at
  br label %next
next:
  %previous = phi i32 [0, %entry], [%worker, %look], [%worker, %claim], [%worker, %rouse]
  %worker = add i32 %previous, 1
  %exists = icmp ult i32 %worker, %threads
  %needed = icmp ult i32 %worker, %chunks
  %more = and i1 %exists, %needed
  br i1 %more, label %look, label %done
look:
  {_seat("%worker", "lock", "asleep")}
  %seen = load atomic i32, ptr %asleep.at seq_cst, align 4
  %awake = icmp eq i32 %seen, 0
  br i1 %awake, label %next, label %claim
claim:
  %flag = atomicrmw xchg ptr %asleep.at, i32 0 seq_cst
  %retracted = icmp eq i32 %flag, 0
  br i1 %retracted, label %next, label %rouse
rouse:
  %release = load ptr, ptr %release.at
  %lock = load ptr, ptr %lock.at
  call void %release(ptr %lock)
  br label %next
done:
  ret void
}}

; Runs every chunk of a task. The caller's lock is never released, so waiting for it is a nap.
define void @treadle_launch(ptr %pool, ptr %task, ptr %frame, i32 %chunks) nounwind {{
entry:
  {_fields("acquire", "task", "frame", "generation", "unfinished", "busy")}
  {_seat("0", "lock")}
  %taken = atomicrmw xchg ptr %busy.at, i32 1 acquire
  %free = icmp eq i32 %taken, 0
  br i1 %free, label %publish, label %alone
alone:
  %chunk = phi i32 [0, %entry], [%chunk.next, %alone]
  call void %task(ptr %frame, i32 %chunk, i32 0)
  %chunk.next = add i32 %chunk, 1
  %more = icmp ult i32 %chunk.next, %chunks
  br i1 %more, label %alone, label %done
publish:
  store ptr %task, ptr %task.at
  store ptr %frame, ptr %frame.at
  store atomic i32 %chunks, ptr %unfinished.at monotonic, align 4
  call void @deal(ptr %pool, i32 %chunks)
  atomicrmw add ptr %generation.at, i32 1 seq_cst
  call void @wake(ptr %pool, i32 %chunks)
  call void @drain(ptr %pool, i32 0)
  br label %wait
wait:
  %spins = phi i32 [0, %publish], [%spins.more, %rest], [%spins, %nap]
  %unfinished = load atomic i32, ptr %unfinished.at acquire, align 4
  %finished = icmp eq i32 %unfinished, 0
  br i1 %finished, label %leave, label %rest
rest:
  {pause}
  %spins.more = add i32 %spins, 1
  %patient = icmp ult i32 %spins, {_SPINS}
  br i1 %patient, label %wait, label %nap
nap:
  %acquire = load ptr, ptr %acquire.at
  %lock = load ptr, ptr %lock.at
  call i32 %acquire(ptr %lock, i64 {_NAP_MICROSECONDS}, i32 0)
  ; A worker may be in a loop that never ends, and only this thread can learn of Ctrl-C.
  call i1 @treadle_poll(ptr %pool, ptr %frame, i32 0)
  br label %wait
leave:
  store atomic i32 0, ptr %busy.at release, align 4
  br label %done
done:
  ret void
}}
"""
