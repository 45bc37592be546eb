package hba

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/walrelay/walrelay/proxy/internal/textfile"
)

// maxFiles bounds the files that one load reads, and so ends any cycle among them.
const maxFiles = 100

// Load reads a file of rules, and those that it includes.
func Load(path string) (Rules, error) {
	records, err := new(loader).records(path)
	if err != nil {
		return nil, err
	}
	rules, err := parse(records)
	if err == nil && len(rules) == 0 {
		return nil, fmt.Errorf("%s has no rules, so nobody could connect", path)
	}
	return rules, err
}

type loader struct{ files int }

func (l *loader) lex(path string) ([]record, error) {
	l.files++
	if l.files > maxFiles {
		return nil, fmt.Errorf("%s: more than %d files are included; does one include itself?", path, maxFiles)
	}
	content, err := textfile.Read(path)
	if err != nil {
		return nil, err
	}
	records, err := lex(path, content)
	for _, r := range records {
		for i := range r.fields {
			if r.fields[i], err = l.expand(path, r.fields[i]); err != nil {
				return nil, err
			}
		}
	}
	return records, err
}

// expand replaces each @file with the words in it.
func (l *loader) expand(from string, words field) (expanded field, err error) {
	for _, t := range words {
		if t.quoted || len(t.text) < 2 || t.text[0] != '@' {
			expanded = append(expanded, t)
			continue
		}
		records, err := l.lex(beside(from, t.text[1:]))
		if err != nil {
			return nil, err
		}
		for _, r := range records {
			for _, f := range r.fields {
				expanded = append(expanded, f...)
			}
		}
	}
	return expanded, nil
}

// records returns a file's records, with each include directive replaced by the records that it includes.
func (l *loader) records(path string) (all []record, err error) {
	records, err := l.lex(path)
	for _, r := range records {
		twoWords := len(r.fields) == 2 && len(r.fields[0]) == 1 && len(r.fields[1]) == 1
		if !twoWords || !strings.HasPrefix(r.fields[0][0].text, "include") {
			all = append(all, r)
			continue
		}
		paths, err := included(r.fields[0][0].text, beside(path, r.fields[1][0].text))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", r.where, err)
		}
		for _, path := range paths {
			more, err := l.records(path)
			if err != nil {
				return nil, err
			}
			all = append(all, more...)
		}
	}
	return all, err
}

func included(directive, path string) (paths []string, err error) {
	switch directive {
	case "include", "include_if_exists":
		_, err = os.Stat(path)
		if errors.Is(err, fs.ErrNotExist) && directive != "include" {
			return nil, nil
		}
		return []string{path}, err
	case "include_dir":
		entries, err := os.ReadDir(path)
		for _, entry := range entries {
			if name := entry.Name(); !entry.IsDir() && name[0] != '.' && filepath.Ext(name) == ".conf" {
				paths = append(paths, filepath.Join(path, name))
			}
		}
		return paths, err
	}
	return nil, fmt.Errorf("unknown directive %q; use include, include_if_exists or include_dir", directive)
}

func beside(file, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(filepath.Dir(file), path)
}
