#!/bin/sh
# Prints the checkout's version: v1.2.0 at that tag, v1.2.0+3.gabc1234 three commits later,
# and v0.0.0+<commits>.gabc1234 before any tag. Changes that are not committed add "dirty".
set -eu
cd "$(dirname "$0")/.."

if ! commit=$(git rev-parse --short HEAD 2>/dev/null); then
	echo "this is no git checkout: give the version, as in VERSION=v1.2.0" >&2
	exit 1
fi
tag=$(git describe --tags --abbrev=0 --match 'v[0-9]*' 2>/dev/null) || tag=
count=$(git rev-list --count "${tag:+$tag..}HEAD")
build=
[ "$count" = 0 ] || build="+$count.g$commit"
[ -z "$(git status --porcelain)" ] || build="${build:-+0.g$commit}.dirty"
echo "${tag:-v0.0.0}$build"
