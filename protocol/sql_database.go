package protocol

import "slices"

// ExclusiveDatabase recognizes a statement that fails while another session is connected to a database: one that
// drops, renames, moves or copies it. It returns the statement's command and that database, or two empty strings. A
// template whose name is written as a string is not recognized.
func ExclusiveDatabase(tokens []SQLToken) (command, database string) {
	at := func(i int) SQLToken {
		if i >= len(tokens) {
			return SQLToken{}
		}
		return tokens[i]
	}
	name := 2
	switch {
	case !at(1).Is("database"):
		return "", ""
	case at(0).Is("drop"):
		command = "DROP DATABASE"
		if at(2).Is("if") && at(3).Is("exists") {
			name = 4
		}
	case at(0).Is("alter") && (at(3).Is("rename") || at(3).Is("set") && at(4).Is("tablespace")):
		command = "ALTER DATABASE"
	case at(0).Is("create") && len(tokens) > 3:
		option := slices.IndexFunc(tokens[3:], func(t SQLToken) bool { return t.Is("template") })
		if option < 0 {
			return "", ""
		}
		command, name = "CREATE DATABASE", 3+option+1
		if at(name).Is("=") {
			name++
		}
	}
	if command == "" || !at(name).Names(at(name).Text) {
		return "", ""
	}
	return command, at(name).Text
}
