"""Native code that lets Ctrl-C end a long call. The pool polls it between chunks, and long loops do too.

It runs no signal handler, which might use the arrays that are being written. It only looks whether Python's
own handler is about to raise `KeyboardInterrupt`, and if so has every thread stop at its next poll.
"""

from __future__ import annotations

import ctypes
import sys

from treadle.backends.cpu.layouts import NEXT_LOOK

_FIRST_LOOK = 4 * 10**8
"""In nanoseconds. A call that is shorter than this always runs to its end."""
_BETWEEN_LOOKS = 10**8

if sys.version_info >= (3, 13):
    _CLOCK = "i32 @PyTime_MonotonicRaw(ptr)"
    _NOW = "%time = alloca i64\n  call i32 @PyTime_MonotonicRaw(ptr %time)\n  %now = load i64, ptr %time"
else:
    _CLOCK = "i64 @_PyTime_GetMonotonicClock()"
    _NOW = "%now = call i64 @_PyTime_GetMonotonicClock()"

_LONG = f"i{8 * ctypes.sizeof(ctypes.c_ulong)}"
_DECLARED = (
    _CLOCK,
    f"{_LONG} @PyThread_get_thread_ident()",
    "i32 @PyGILState_Ensure()",
    "void @PyGILState_Release(i32)",
    "ptr @PyObject_CallNoArgs(ptr)",
    "void @Py_DecRef(ptr)",
    "i32 @PyOS_InterruptOccurred()",
    "void @PyErr_SetInterrupt()",
)
IMPORTS = [each[each.index("@") + 1 : each.index("(")] for each in _DECLARED]


def source(fields: str) -> str:
    """`fields` gives the addresses of the pool's `main_thread`, `handler_now` and `raising_handler`."""
    declarations = "\n".join(f"declare {each}" for each in _DECLARED)
    return f"""
{declarations}

; Whether to stop. The frame has the time of the next look: 0 as a call starts, and -1 once stopped.
define i1 @treadle_poll(ptr %pool, ptr %frame, i32 %worker) nounwind {{
entry:
  %due.at = getelementptr i8, ptr %frame, i64 {NEXT_LOOK}
  %due = load atomic i64, ptr %due.at monotonic, align 8
  %stopped = icmp slt i64 %due, 0
  %helps = icmp ne i32 %worker, 0
  %knows = or i1 %stopped, %helps
  br i1 %knows, label %done, label %look
look:
  %next = call i64 @next_look(ptr %pool, i64 %due)
  %same = icmp eq i64 %next, %due
  br i1 %same, label %done, label %note
note:
  store atomic i64 %next, ptr %due.at monotonic, align 8
  %stops = icmp slt i64 %next, 0
  ret i1 %stops
done:
  ret i1 %stopped
}}

define internal i64 @next_look(ptr %pool, i64 %due) nounwind {{
entry:
  {_NOW}
  {fields}
  %starts = icmp eq i64 %due, 0
  br i1 %starts, label %start, label %compare
start:
  %first = add i64 %now, {_FIRST_LOOK}
  ret i64 %first
compare:
  %early = icmp slt i64 %now, %due
  br i1 %early, label %later, label %identify
identify:
  %thread = call {_LONG} @PyThread_get_thread_ident()
  %main = load {_LONG}, ptr %main_thread.at
  %is_main = icmp eq {_LONG} %thread, %main
  br i1 %is_main, label %ask, label %later
ask:
  %gil = call i32 @PyGILState_Ensure()
  %getter = load ptr, ptr %handler_now.at
  %handler = call ptr @PyObject_CallNoArgs(ptr %getter)
  call void @Py_DecRef(ptr %handler)
  %raising = load ptr, ptr %raising_handler.at
  %raises = icmp eq ptr %handler, %raising
  br i1 %raises, label %take, label %resume
take:
  %signalled = call i32 @PyOS_InterruptOccurred()
  %quiet = icmp eq i32 %signalled, 0
  br i1 %quiet, label %resume, label %stop
stop:
  call void @PyErr_SetInterrupt()
  call void @PyGILState_Release(i32 %gil)
  ret i64 -1
resume:
  call void @PyGILState_Release(i32 %gil)
  %again = add i64 %now, {_BETWEEN_LOOKS}
  ret i64 %again
later:
  ret i64 %due
}}
"""
