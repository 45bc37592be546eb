package main

import (
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// release is set by the linker for packages and images, which may be built without the repository.
var release string

// version returns release if that is set, and otherwise the module's version, which Go takes from the repository's tag
// or commit.
func version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

type versionInfo struct {
	Version string `json:"version"`
	Go      string `json:"go"`
}

func (a *app) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print the version of this program", Args: noArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			a.understood = true
			info := versionInfo{Version: version(), Go: runtime.Version()}
			return show(a, command, info, fmt.Sprintf("walrelay %s (%s)\n", info.Version, info.Go))
		},
	}
}
