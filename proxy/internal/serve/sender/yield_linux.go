package sender

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// yield gives up the CPU between two writes of a backlog. Without it the kernel lets such a stream keep a core for
// milliseconds, while a live commit waits for that core.
func yield() {
	runtime.Gosched()
	_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // It cannot fail.
}
