"""`fork`, Ctrl-C and exit, each in a process of its own."""

import signal
import sys

import pytest

from tests.processes import needs_fork, run_with_samples

needs_alarms = pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="this system has no SIGALRM")

STATUS_CONTROL_C_EXIT = 0xC000013A

FORKING = """
        import os, signal, sys, threading, time, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def in_child(work):
            sys.stdout.flush()
            if not (child := os.fork()):
                signal.alarm(100)
                work()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
"""
SLOW = """
        import signal, sys, threading, time
        from tests.keyboard import press_ctrl_c

        signal.signal(signal.SIGINT, signal.default_int_handler)

        @td.kernel
        def churn(x: Array[i32], rounds: i32) -> None:
            for i in range(len(x)):
                v = x[i]
                for _ in range(rounds):
                    v = v * v + 1
                x[i] = v

        def interrupt_in(seconds):
            timer = threading.Timer(seconds, press_ctrl_c)
            timer.daemon = True
            timer.start()
"""


@needs_fork
def test_a_child_uses_the_cpu_or_is_told_why_not(tier, tmp_path):
    script = """
        tier = os.environ["TREADLE_PREFER"]
        x, never_placed, marked = placed(ramp(1 << 18)), td.resident(ramp(4)), failed()
        shift(x, 1.0)

        def work():
            try:
                print(x.read()[1])
                shift(ramp(4), 1.0)
            except td.DeviceError as error:
                print("fork" in str(error))
                for refused in (lambda: shift(ramp(4), 1.0), td.Runtime):
                    try:
                        refused()
                    except td.TierError as error:
                        print("spawn" in str(error))
            td.configure(prefer=[tier, "webgpu", "cpu"])
            x.write(ramp(1 << 18))
            shift(x, 5.0)
            print(x.read()[1], float(total(never_placed)))

        in_child(work)
        shift(x, 1.0)
        print(x.read()[1])
        try:
            marked.read()
        except IndexError:
            print("marked")
    """
    done = run_with_samples(tmp_path, FORKING + script, TREADLE_PREFER=tier)
    first = ["2.0"] if tier == "cpu" else ["True"] * 3
    assert (done.stdout.split(), done.stderr) == ([*first, "6.0", "6.0", "3.0", "marked"], "")


@needs_fork
def test_forking_while_another_thread_opens_compiles_and_calls(tier, tmp_path):
    script = """
        td.configure(prefer=[os.environ["TREADLE_PREFER"], "cpu"])
        x, calls, is_done = td.zeros(1 << 18), 0, False

        def keep_calling():
            global calls
            while not is_done:
                shift(x, 1.0)
                calls += 1
                x.read()
                time.sleep(0.001)

        def work():
            with td.using(prefer=["cpu"]):
                assert total(ramp(1 << 18) % 2) == 1 << 17

        (thread := threading.Thread(target=keep_calling)).start()
        for _ in range(3):
            in_child(work)
        is_done = True
        thread.join()
        print(calls > 0 and (x.read() == calls).all())
    """
    done = run_with_samples(tmp_path, FORKING + script, TREADLE_PREFER=tier)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_ctrl_c_ends_a_long_wait_and_loses_no_call(tier, tmp_path):
    """The work is doubled until it takes long, on a device of any speed."""
    script = """
        x, count, calls, took = td.zeros(1 << 14, i32), td.zeros(4), 1, 0
        churn(x, 1)
        shift(count, 0.0)

        def work():
            for _ in range(calls):
                churn(x, 4000)
            td.wait()

        while took < 0.6:
            calls *= 2
            start = time.perf_counter()
            work()
            took = time.perf_counter() - start
        calls *= 2
        shift(count, 1.0)
        start = time.perf_counter()
        interrupt_in(0.05)
        try:
            work()
        except KeyboardInterrupt:
            print(time.perf_counter() - start < took)
        shift(count, 1.0)
        print(count.read()[0], len(set(x.read().tolist())))
    """
    done = run_with_samples(tmp_path, SLOW + script, TREADLE_PREFER=tier)
    assert (done.stdout, done.stderr) == ("True\n2.0 1\n", "")


def test_ctrl_c_ends_one_long_cpu_call_unless_a_handler_takes_it(tmp_path):
    script = """
        x, rounds, took = td.zeros(1 << 14, i32), 1000, 0
        churn(x, 1)
        while took < 0.2:
            rounds *= 2
            start = time.perf_counter()
            churn(x, rounds)
            took = time.perf_counter() - start
        rounds = int(rounds / took)

        # The call must have begun when the interrupt comes, even on a busy machine.
        x.fill(0)
        interrupt_in(0.5)
        try:
            churn(x, 16 * rounds)
        except KeyboardInterrupt:
            print(x.read().any(), x.read().all())

        x.fill(0)
        signal.signal(signal.SIGINT, lambda *_: print(x.read().all()))
        interrupt_in(0.5)
        churn(x, 5 * rounds)
    """
    done = run_with_samples(tmp_path, SLOW + script, TREADLE_PREFER="cpu", TREADLE_NUM_THREADS=2)
    assert (done.stdout, done.stderr) == ("True False\nTrue\n", "")


@needs_alarms
def test_ctrl_c_at_any_moment_spoils_at_most_the_call_that_it_ends(tier, tmp_path):
    script = """
        import random

        x, out, index, seen = td.zeros(64), td.zeros(64), td.arange(64), td.zeros(64)
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))

        def note_dropped(ignored):
            # Python drops an exception that is raised in a finaliser, or in this hook. So the hook must not
            # set the timer again, which might then go off before the hook has returned.
            global was_dropped
            if ignored.exc_type is KeyboardInterrupt:
                was_dropped = True
            else:
                sys.__unraisablehook__(ignored)

        sys.unraisablehook = note_dropped

        def step(number):
            global returned
            shift(x, 1.0)
            returned += 1
            gather(x, index, out)
            if number % 3 == 0:
                with td.fuse():
                    add(x, out, td.zeros(64))
                    shift(out, 1.0)
            if number % 5 == 0:
                with td.using(prefer=["cpu"]):
                    saxpy(0.0, x, seen)

        returned = 0
        for number in range(16):
            step(number)
        for _ in range(150):
            try:
                while True:
                    was_dropped = False
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                    while not was_dropped:
                        step(random.randrange(30))
            except KeyboardInterrupt:
                pass
            with td.using(prefer=["cpu"]):
                add(x, td.zeros(64), seen)
            gather(x, index, out)
            (now,) = {*out.read(), *seen.read()}
            assert now - returned in (0, 1), (now, returned)
            returned = int(now)
        print("sound")
    """
    done = run_with_samples(tmp_path, SLOW + script, TREADLE_PREFER=tier)
    assert (done.stdout, done.stderr) == ("sound\n", "")


def test_ctrl_c_ends_the_program_without_waiting_for_its_queue(tier, tmp_path):
    script = """
        churn(x := td.zeros(1 << 14, i32), 1)
        interrupt_in(0.2)
        while True:
            churn(x, 4000)
    """
    status = STATUS_CONTROL_C_EXIT if sys.platform == "win32" else -signal.SIGINT
    done = run_with_samples(tmp_path, SLOW + script, status=status, TREADLE_PREFER=tier)
    assert done.stderr.endswith("KeyboardInterrupt\n") and done.stderr.count("Traceback") == 1


def test_exit_with_work_queued_and_a_thread_that_never_stops(tier, tmp_path):
    script = """
        import atexit, sys, threading

        x, y = placed(ramp(1 << 16)), placed(ramp(8))
        atexit.register(lambda: print(x.read()[0]))

        def keep_calling():
            while True:
                shift(y, 1.0)

        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(300):
            shift(x, 1.0)
        x.read_async().close()
        sys.exit(3)
    """
    done = run_with_samples(tmp_path, script, status=3, TREADLE_PREFER=tier)
    assert (done.stdout, done.stderr) == ("300.0\n", "")
