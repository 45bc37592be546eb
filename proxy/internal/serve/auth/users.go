package auth

import (
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/xdg-go/scram"

	"github.com/walrelay/walrelay/proxy/internal/textfile"
)

const (
	// maxUsers bounds the time that a load spends on hashing passwords.
	maxUsers   = 1000
	maxRoleLen = 63
)

// secret is a role's entry in the users file: a password, or else a verifier. A role with neither cannot use SCRAM.
type secret struct {
	password string
	verifier *scram.StoredCredentials
}

var (
	userLine   = regexp.MustCompile(`^"((?:[^"]|"")+)"[ \t]+"((?:[^"]|"")*)"(?:[ \t].*)?$`)
	verifierRE = regexp.MustCompile(`^SCRAM-SHA-256\$(\d+):([^$:]+)\$([^$:]+):([^$:]+)$`)
	md5Hash    = regexp.MustCompile(`^md5[0-9a-f]{32}$`)
)

// parseUsers parses a users file, which has the format of PgBouncer's auth_file. No error repeats what may be a secret.
func parseUsers(path string, content []byte) (map[string]secret, error) {
	users := map[string]secret{}
	for i, line := range textfile.Lines(content) {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == ';' || line[0] == '#' {
			continue
		}
		role, s, err := parseUser(line)
		if _, listed := users[role]; err == nil && listed {
			err = fmt.Errorf("the role %q is listed twice; keep one line", role)
		} else if len(users) == maxUsers {
			err = fmt.Errorf("there can be at most %d roles", maxUsers)
		}
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, i+1, err)
		}
		users[role] = s
	}
	return users, nil
}

func parseUser(line string) (role string, s secret, err error) {
	parts := userLine.FindStringSubmatch(line)
	if parts == nil || !utf8.ValidString(line) {
		return "", s, errors.New(`write "role" "verifier or password", in UTF-8 and straight double quotes`)
	}
	role, text := strings.ReplaceAll(parts[1], `""`, `"`), strings.ReplaceAll(parts[2], `""`, `"`)
	switch {
	case len(role) > maxRoleLen:
		return "", s, fmt.Errorf("a role's name has at most %d bytes", maxRoleLen)
	case md5Hash.MatchString(text):
		return "", s, fmt.Errorf(
			"the role %q has an MD5 hash; set its password again with password_encryption = 'scram-sha-256'", role)
	case !strings.HasPrefix(strings.TrimSpace(text), mechanism):
		return role, secret{password: text}, nil
	}
	s.verifier = parseVerifier(text)
	if s.verifier == nil {
		return "", s, fmt.Errorf("the verifier of the role %q is malformed; copy all of its rolpassword from pg_authid", role)
	}
	return role, s, nil
}

func parseVerifier(text string) *scram.StoredCredentials {
	parts := verifierRE.FindStringSubmatch(text)
	if parts == nil {
		return nil
	}
	count, countErr := strconv.Atoi(parts[1])
	salt, saltErr := base64.StdEncoding.DecodeString(parts[2])
	stored, storedErr := base64.StdEncoding.DecodeString(parts[3])
	server, serverErr := base64.StdEncoding.DecodeString(parts[4])
	decodeErr := errors.Join(countErr, saltErr, storedErr, serverErr)
	if decodeErr != nil || count < 1 || len(stored) != keyLen || len(server) != keyLen {
		return nil
	}
	factors := scram.KeyFactors{Salt: string(salt), Iters: count}
	return &scram.StoredCredentials{KeyFactors: factors, StoredKey: stored, ServerKey: server}
}
