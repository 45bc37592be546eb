package proxy

import (
	"regexp"
	"slices"

	"github.com/walrelay/walrelay/proxy/internal/textfile"
)

// passwordInConfig matches a password in a connection string of either form, on a line that is no comment.
var passwordInConfig = regexp.MustCompile(`(?m)^[^#\n]*(\bpassword\s*=|postgres(ql)?://[^/@\s]*:[^/@\s]+@)`)

// findPasswordFiles returns the paths of the files with passwords that the settings come from or lead to.
func (l *loaded) findPasswordFiles() []string {
	paths := []string{l.Auth.UsersFile}
	if content, err := textfile.Read(l.File); err == nil && passwordInConfig.Match(content) {
		paths = append(paths, l.File)
	}
	for _, dialer := range l.dialers() {
		paths = append(paths, dialer.PasswordFiles()...)
	}
	slices.Sort(paths)
	return slices.DeleteFunc(slices.Compact(paths), func(path string) bool { return path == "" })
}
