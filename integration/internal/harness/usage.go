package harness

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// tick is the unit of the times in /proc/<pid>/stat.
const tick = 10 * time.Millisecond

// Children returns the process IDs of a server's children.
func (p *Process) Children() (pids []int) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", p.PID()))
	for _, path := range threads {
		content, _ := os.ReadFile(path)
		for _, field := range strings.Fields(string(content)) {
			pid, _ := strconv.Atoi(field)
			pids = append(pids, pid)
		}
	}
	return pids
}

// CPU returns the processor time that the threads of running processes have had.
func CPU(pids ...int) (total time.Duration) {
	for _, pid := range pids {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
		for _, path := range threads {
			var running time.Duration
			content, _ := os.ReadFile(path)
			_, _ = fmt.Sscan(string(content), &running) // The thread may have ended.
			total += running
		}
	}
	return total
}

// CPU returns the processor time of a process and its children, including the children that have ended.
func (p *Process) CPU() time.Duration {
	for {
		ended := p.endedChildrenCPU()
		if running := CPU(append(p.Children(), p.PID())...); p.endedChildrenCPU() == ended {
			return ended + running
		}
	}
}

func (p *Process) endedChildrenCPU() time.Duration {
	content, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.PID()))
	p.w.Must(err)
	fields := strings.Fields(string(content[strings.LastIndexByte(string(content), ')'):]))
	user, _ := strconv.Atoi(fields[14])
	system, _ := strconv.Atoi(fields[15])
	return time.Duration(user+system) * tick
}

// Written returns the bytes that a process has passed to write calls, for files and for sockets.
func (p *Process) Written() (bytes int64) {
	content, err := os.ReadFile(fmt.Sprintf("/proc/%d/io", p.PID()))
	p.w.Must(err)
	_, rest, _ := strings.Cut(string(content), "wchar:")
	_, err = fmt.Sscan(rest, &bytes)
	p.w.Must(err)
	return bytes
}

// state returns the letter with which ps shows a process's state, or "" if there is no such process.
func state(pid int) string {
	content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(content), "State:\t")
	return rest[:min(1, len(rest))]
}

// halt sends SIGSTOP, and returns the process's children once it has stopped and can neither start nor reap one.
func (p *Process) halt() (children []int) {
	p.Signal(syscall.SIGSTOP)
	p.w.Promptly("a process stops", func() bool { return state(p.PID()) == "T" || !p.Running() })
	return p.Children()
}

// Freeze stops a process and its children, until thaw is called or the scenario ends.
func (p *Process) Freeze() (thaw func()) {
	children := p.halt()
	signalAll := func(signal syscall.Signal) {
		for _, pid := range children {
			_ = syscall.Kill(pid, signal) // A frozen parent cannot have reaped it, so the ID is still its own.
		}
	}
	signalAll(syscall.SIGSTOP)
	thaw = func() {
		signalAll(syscall.SIGCONT)
		children = nil
		p.Signal(syscall.SIGCONT)
	}
	p.w.t.Cleanup(thaw)
	return thaw
}
