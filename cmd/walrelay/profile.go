//go:build profile

package main

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime/pprof"
)

// profile has a build with this tag write a CPU profile of the relay into the directory WALRELAY_PROFILE.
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
