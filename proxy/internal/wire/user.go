package wire

import (
	"fmt"
	"os/user"
)

// UserName returns the name of a user of this machine, or its number if it has none.
func UserName(uid int) string {
	if known, err := user.LookupId(fmt.Sprint(uid)); err == nil {
		return known.Username
	}
	return fmt.Sprint("uid ", uid)
}
