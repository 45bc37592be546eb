package bucket

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/spool/archive"
)

const (
	defaultEndpoint = "https://s3.amazonaws.com"
	// A request gets requestTimeout, and an upload another second for each slowestUpload bytes.
	requestTimeout = 30 * time.Second
	slowestUpload  = 64 << 10
	// getTimeout allows for the largest piece over a slow link.
	getTimeout = 2 * time.Minute
	// answerTimeout is how long the store may take to begin its answer.
	answerTimeout = 10 * time.Second
)

// s3 is a prefix in a bucket.
type s3 struct {
	client         minio.Core
	bucket, prefix string
}

func openS3(settings config.Archive) (*s3, error) {
	text := cmp.Or(settings.Endpoint, os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL"), defaultEndpoint)
	text, err := config.ParseEndpoint(text)
	if err != nil {
		return nil, fmt.Errorf("the archive's endpoint: %w", err)
	}
	endpoint, _ := url.Parse(text) // It has just been parsed.
	secure := endpoint.Scheme == "https"
	transport, err := minio.DefaultTransport(secure)
	if err != nil {
		return nil, err
	}
	transport.ResponseHeaderTimeout = answerTimeout
	sources := []credentials.Provider{&credentials.EnvAWS{}, &credentials.FileAWSCredentials{}}
	if !strings.EqualFold(os.Getenv("AWS_EC2_METADATA_DISABLED"), "true") {
		sources = append(sources, &credentials.IAM{Client: &http.Client{Timeout: answerTimeout}})
	}
	client, err := minio.NewCore(endpoint.Host, &minio.Options{
		Creds: credentials.NewChainCredentials(sources), Secure: secure, Transport: transport,
		Region: cmp.Or(settings.Region, os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION")),
		// The caller tries again, and says meanwhile what is wrong.
		MaxRetries: 1,
	})
	if err != nil {
		return nil, fmt.Errorf("the archive's endpoint: %w", err)
	}
	s := &s3{client: *client, bucket: settings.URL.Bucket}
	if settings.URL.Path != "" {
		s.prefix = settings.URL.Path + "/"
	}
	return s, nil
}

// explain maps the answers that are no failure of the store, and leaves the request's URL out of the others.
func explain(err error) error {
	if failed, is := errors.AsType[*url.Error](err); is {
		return failed.Err
	}
	switch answer := minio.ToErrorResponse(err); {
	case answer.Code == minio.NoSuchKey:
		return archive.ErrNotFound
	case answer.StatusCode == http.StatusPreconditionFailed:
		return archive.ErrChanged
	}
	return err
}

func (s *s3) Get(ctx context.Context, name string) ([]byte, archive.Version, error) {
	ctx, cancel := context.WithTimeout(ctx, getTimeout)
	defer cancel()
	body, info, _, err := s.client.GetObject(ctx, s.bucket, s.prefix+name, minio.GetObjectOptions{})
	if err != nil {
		return nil, "", explain(err)
	}
	content, err := readAll(body, info.Size)
	return content, archive.Version(info.ETag), errors.Join(err, body.Close())
}

func (s *s3) put(
	ctx context.Context, name string, content []byte, options minio.PutObjectOptions,
) (archive.Version, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout+time.Duration(len(content)/slowestUpload)*time.Second)
	defer cancel()
	// The store checks the MD5 sum, which is signed. A second digest of the content would only cost time.
	options.SendContentMd5, options.DisableContentSha256, options.DisableMultipart = true, true, true
	info, err := s.client.Client.PutObject(ctx, s.bucket, s.prefix+name, bytes.NewReader(content), int64(len(content)),
		options)
	return archive.Version(info.ETag), explain(err)
}

func (s *s3) Put(ctx context.Context, name string, content []byte) error {
	_, err := s.put(ctx, name, content, minio.PutObjectOptions{})
	return err
}

func (s *s3) Swap(ctx context.Context, name string, content []byte, old archive.Version) (archive.Version, error) {
	var options minio.PutObjectOptions
	if old == "" {
		options.SetMatchETagExcept("*")
	} else {
		options.SetMatchETag(string(old))
	}
	version, err := s.put(ctx, name, content, options)
	switch {
	case errors.Is(err, archive.ErrNotFound):
		return "", archive.ErrChanged
	case minio.ToErrorResponse(err).StatusCode == http.StatusNotImplemented:
		return "", archive.ErrUnconditional
	}
	return version, err
}

func (s *s3) Delete(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	err := explain(s.client.RemoveObject(ctx, s.bucket, s.prefix+name, minio.RemoveObjectOptions{}))
	if errors.Is(err, archive.ErrNotFound) {
		return nil
	}
	return err
}

func (s *s3) List(ctx context.Context, visit func(name string) error) error {
	options := minio.ListObjectsOptions{Prefix: s.prefix, Recursive: true}
	for object := range s.client.ListObjectsIter(ctx, s.bucket, options) {
		if object.Err != nil {
			return explain(object.Err)
		}
		if err := visit(strings.TrimPrefix(object.Key, s.prefix)); err != nil {
			return err
		}
	}
	return context.Cause(ctx)
}
