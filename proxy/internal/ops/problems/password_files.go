package problems

import (
	"fmt"
	"io/fs"
	"os"

	"github.com/walrelay/walrelay/proxy/admin"
)

// readableByOthers is the permission that lets every user of the machine read a file.
const readableByOthers fs.FileMode = 0o004

// PasswordFile is a file that has passwords or verifiers.
type PasswordFile struct {
	Path string
	Mode fs.FileMode
}

// StatPasswordFiles gathers the modes of some files with passwords. It leaves out a file that is not there.
func StatPasswordFiles(paths []string) (files []PasswordFile) {
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			files = append(files, PasswordFile{Path: path, Mode: info.Mode().Perm()})
		}
	}
	return files
}

func exposedPasswords(f Facts) (list []admin.Problem) {
	for _, file := range f.PasswordFiles {
		if file.Mode&readableByOthers != 0 {
			list = append(list, admin.Problem{
				Kind: admin.KindPasswordsExposed, Level: admin.Warning, Subject: "file " + file.Path,
				Cause:  fmt.Sprintf("%q has passwords, and its mode %04o lets every user read it", file.Path, file.Mode),
				Remedy: "Run chmod o-rwx on it. Change the passwords if others may have read them.",
			})
		}
	}
	return list
}
