//go:build profile

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime/pprof"
)

// profile starts a CPU profile of the relay, in a file in the directory that WALRELAY_PROFILE names. It exists only in
// a build with the tag profile.
func profile() (stop func()) {
	out, err := os.Create(filepath.Join(os.Getenv("WALRELAY_PROFILE"), fmt.Sprint(os.Getpid(), ".pprof")))
	if err == nil {
		err = pprof.StartCPUProfile(out)
	}
	if err != nil {
		panic(err)
	}
	return pprof.StopCPUProfile
}
