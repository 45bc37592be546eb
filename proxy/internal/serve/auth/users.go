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

// secret is a password, or else a verifier. With neither, nothing can be proved.
type secret struct {
	password string
	verifier *scram.StoredCredentials
}

var (
	userLine   = regexp.MustCompile(`^"((?:[^"]|"")+)"[ \t]+"((?:[^"]|"")*)"(?:[ \t].*)?$`)
	verifierRE = regexp.MustCompile(`^SCRAM-SHA-256\$(\d+):([^$:]+)\$([^$:]+):([^$:]+)$`)
	md5Hash    = regexp.MustCompile(`^md5[0-9a-f]{32}$`)
)

// parseUsers reads PgBouncer's format. No error repeats what may be a secret.
func parseUsers(path string, content []byte) (map[string]secret, error) {
	users := map[string]secret{}
	for i, line := range textfile.Lines(content) {
		if line = strings.TrimSpace(line); line == "" || line[0] == ';' || line[0] == '#' {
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
		return "", s, fmt.Errorf("the role %q has an MD5 hash; set its password again with password_encryption = 'scram-sha-256'", role)
	case !strings.HasPrefix(strings.TrimSpace(text), mechanism):
		return role, secret{password: text}, nil
	}
	if s.verifier = parseVerifier(text); s.verifier == nil {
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
	if errors.Join(countErr, saltErr, storedErr, serverErr) != nil || count < 1 || len(stored) != keyLen || len(server) != keyLen {
		return nil
	}
	return &scram.StoredCredentials{KeyFactors: scram.KeyFactors{Salt: string(salt), Iters: count}, StoredKey: stored, ServerKey: server}
}
