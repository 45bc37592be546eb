package config

import (
	"errors"
	"net/url"
	"path"
	"strings"
	"time"
)

// Archive is the [archive] table.
type Archive struct {
	// URL is zero for a relay that has no archive.
	URL ArchiveURL
	// Endpoint and Region are empty if the AWS_* variables, or the defaults, are to count.
	Endpoint, Region string
	// Retain is how long the archive keeps what no slot needs.
	Retain time.Duration
}

// Set reports whether the relay has an archive.
func (a Archive) Set() bool { return a.URL != ArchiveURL{} }

// Reach returns how long the relay keeps what no slot needs, in the spool or in the archive.
func (c *Config) Reach() time.Duration {
	if c.Archive.Set() {
		return max(c.Spool.Retain, c.Archive.Retain)
	}
	return c.Spool.Retain
}

// ArchiveURL says where an archive lies.
type ArchiveURL struct {
	// Bucket is empty for a directory. Path is then the directory's, and otherwise a prefix with no slash at either end.
	Bucket, Path string
}

func (u ArchiveURL) String() string {
	if u.Bucket == "" {
		return "file://" + u.Path
	}
	return strings.TrimSuffix("s3://"+u.Bucket+"/"+u.Path, "/")
}

// ParseArchiveURL reads the value of archive.url. No error repeats the value, which may have a secret by mistake.
func ParseArchiveURL(value string) (ArchiveURL, error) {
	u, err := url.Parse(value)
	switch {
	case err != nil || u.Opaque != "":
	case u.User != nil || u.RawQuery != "" || u.Fragment != "":
		return ArchiveURL{}, errors.New("it can have no login and no parameters; " +
			"use archive.endpoint, archive.region and the AWS_* variables")
	case u.Scheme == "s3" && u.Port() != "":
		return ArchiveURL{}, errors.New("a bucket's name must follow s3://; give the server in archive.endpoint")
	case u.Scheme == "s3" && u.Host != "":
		return ArchiveURL{Bucket: u.Host, Path: strings.Trim(path.Clean("/"+u.Path), "/")}, nil
	case u.Scheme == "file" && u.Host == "" && path.IsAbs(u.Path):
		return ArchiveURL{Path: path.Clean(u.Path)}, nil
	}
	return ArchiveURL{}, errors.New("it must be like s3://bucket/prefix or file:///absolute/directory")
}

// ParseEndpoint reads the address of an S3 server. Without a scheme that is reached by HTTPS.
func ParseEndpoint(value string) (string, error) {
	if !strings.Contains(value, "://") {
		value = "https://" + value
	}
	u, err := url.Parse(value)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || u.User != nil ||
		strings.Trim(u.Path, "/") != "" || u.RawQuery != "" {
		return "", errors.New("it must be like https://host or http://host:port, with no login and no path")
	}
	return u.Scheme + "://" + u.Host, nil
}

// Remedy returns the command that brings a lost relay with these settings back.
func (a Archive) Remedy() string {
	if a.Set() {
		return "walrelay restore"
	}
	return "walrelay recover"
}
