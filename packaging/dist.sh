#!/bin/sh
# Builds an archive and a Debian package for each architecture, and their checksums.
# The same commit and Go release give the same bytes. docs/install.md lists the variables.
set -eu
cd "$(dirname "$0")/.."
umask 022
export CGO_ENABLED=0 LC_ALL=C

VERSION=${VERSION:-$(packaging/version.sh)}
ARCHS=${ARCHS:-amd64 arm64}
DIST=${DIST:-dist}
MAINTAINER=${MAINTAINER:-walrelay <nobody@walrelay.invalid>}
SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || date +%s)}
export SOURCE_DATE_EPOCH

fail() {
	echo "$0: $*" >&2
	exit 1
}

echo "$VERSION" | grep -Eqx 'v[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.]+)?(\+[0-9A-Za-z.]+)?' ||
	fail "VERSION is \"$VERSION\"; write it as v1.2.0 or v1.2.0-rc.1"
for arch in $ARCHS; do
	case $arch in
	amd64 | arm64) ;;
	*) fail "ARCHS has \"$arch\"; use amd64 and arm64" ;;
	esac
done
command -v dpkg-deb >/dev/null || fail "dpkg-deb is missing: install the package dpkg"

# To dpkg a tilde sorts before the release, as a hyphen does in a tag.
deb_version=$(echo "${VERSION#v}" | tr - '~')
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM

# notices prints the licences of all that is linked into the program.
notices() {
	{
		echo "Go $(go env GOROOT)"
		GOOS=linux go list -buildvcs=false -deps -f '{{with .Module}}{{if not .Main}}{{.Path}} {{.Dir}}{{end}}{{end}}' ./cmd/walrelay | sort -u
	} | while read -r module dir; do
		for file in "$dir"/LICEN[CS]E* "$dir"/[Ll]icen[cs]e* "$dir"/COPYING* "$dir"/NOTICE*; do
			[ ! -f "$file" ] || printf '==== %s: %s\n\n%s\n\n' "$module" "${file##*/}" "$(cat "$file")"
		done
	done
}

# gather collects what is the same for every architecture, as the archives have it.
gather() {
	mkdir -p "$1/completions" "$1/monitoring"
	cp -R README.md CHANGELOG.md docs packaging/walrelay.toml packaging/walrelay.service "$1"
	find packaging -maxdepth 1 \( -name prometheus -o -name grafana \) -exec cp -R {} "$1/monitoring" \;
	notices >"$1/third-party-licenses.txt"
	GOOS='' GOARCH='' go build -trimpath -buildvcs=false -o "$work/native" ./cmd/walrelay
	for shell in bash zsh fish; do
		"$work/native" completion $shell >"$1/completions/walrelay.$shell"
	done
	chmod -R u=rwX,go=rX "$1"
}

# package lays an archive's directory out for Debian. The data directory is not among
# the files, so that dpkg has no say over it.
package() {
	from=$1 arch=$2 root=$work/deb-$2
	share=$root/usr/share
	doc=$share/doc/walrelay
	install -D "$from/walrelay" "$root/usr/bin/walrelay"
	install -D -m 644 "$from/walrelay.toml" "$root/etc/walrelay/walrelay.toml"
	install -D -m 644 "$from/walrelay.service" "$root/lib/systemd/system/walrelay.service"
	install -D -m 644 "$from/completions/walrelay.bash" "$share/bash-completion/completions/walrelay"
	install -D -m 644 "$from/completions/walrelay.zsh" "$share/zsh/vendor-completions/_walrelay"
	install -D -m 644 "$from/completions/walrelay.fish" "$share/fish/vendor_completions.d/walrelay.fish"
	install -D -m 644 packaging/deb/lintian-overrides "$share/lintian/overrides/walrelay"
	install -D -m 644 packaging/deb/copyright "$doc/copyright"
	cp -R "$from/README.md" "$from/docs" "$from/third-party-licenses.txt" "$doc"
	cp -R "$from/monitoring" "$share/walrelay"
	printf 'walrelay (%s) unstable; urgency=medium\n\n  * Build of %s.\n\n -- %s  %s\n' \
		"$deb_version" "$VERSION" "$MAINTAINER" "$(date -Ru -d "@$SOURCE_DATE_EPOCH")" | gzip -9n >"$doc/changelog.gz"

	size=$(find "$root" -type f -printf '%s\n' | awk '{ kB += int(($1 + 1023) / 1024) } END { print kB }')
	install -D -t "$root/DEBIAN" packaging/deb/postinst packaging/deb/prerm packaging/deb/postrm
	echo /etc/walrelay/walrelay.toml >"$root/DEBIAN/conffiles"
	(cd "$root" && find lib usr -type f | sort | xargs -d '\n' md5sum >DEBIAN/md5sums)
	printf 'Version: %s\nArchitecture: %s\nMaintainer: %s\nInstalled-Size: %s\n' "$deb_version" "$arch" "$MAINTAINER" "$size" |
		cat packaging/deb/control - >"$root/DEBIAN/control"
	find "$root" -exec touch -d "@$SOURCE_DATE_EPOCH" {} +
	dpkg-deb --root-owner-group -Zgzip --build "$root" "$work/out/walrelay_${deb_version}_$arch.deb" >/dev/null
}

mkdir "$work/out"
gather "$work/common"
for arch in $ARCHS; do
	name=walrelay_${VERSION#v}_linux_$arch
	cp -R "$work/common" "$work/$name"
	GOOS=linux GOARCH=$arch go build -trimpath -buildvcs=false -ldflags "-s -w -X main.release=$VERSION" -o "$work/$name/walrelay" ./cmd/walrelay
	tar -C "$work" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -I 'gzip -n' -cf "$work/out/$name.tar.gz" "$name"
	package "$work/$name" "$arch"
done

mkdir -p "$DIST"
cp "$work"/out/* "$DIST"
(cd "$work/out" && sha256sum -- *) >"$DIST/SHA256SUMS"
cat "$DIST/SHA256SUMS"
