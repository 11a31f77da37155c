//! From a secret to the TLS settings of both ends, with raw public keys (RFC 7250).

use std::{error::Error as AnyError, sync::Arc};

use aws_lc_rs::{
    hkdf::{HKDF_SHA256, Salt},
    signature::Ed25519KeyPair,
};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};

/// Part of the protocol, like the names of the two roles.
const SALT: &[u8] = b"stressctl secret 1";

type Failure = Box<dyn AnyError + Send + Sync>;

pub(super) fn configure(secret: &[u8]) -> Result<(ClientConfig, ServerConfig), Failure> {
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let (controller, worker) = (key_of(secret, b"controller")?, key_of(secret, b"worker")?);
    let only = |owner: &CertifiedKey| {
        let algorithms = provider.signature_verification_algorithms;
        Arc::new(OnlyKey { key: owner.cert[0].clone(), algorithms })
    };
    let mut client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(only(&worker))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
            controller.clone(),
        )));
    let mut server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(only(&controller))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(worker)));
    (client.resumption, server.send_tls13_tickets) = (Resumption::disabled(), 0);
    Ok((client, server))
}

fn key_of(secret: &[u8], role: &[u8]) -> Result<Arc<CertifiedKey>, Failure> {
    let mut seed = [0; 32];
    Salt::new(HKDF_SHA256, SALT).extract(secret).expand(&[role], HKDF_SHA256)?.fill(&mut seed)?;
    let pair = Ed25519KeyPair::from_seed_unchecked(&seed)?.to_pkcs8()?;
    let key = crypto::aws_lc_rs::sign::any_eddsa_type(&pair.as_ref().into())?;
    let public = key.public_key().ok_or("the key has no public half")?.to_vec();
    Ok(Arc::new(CertifiedKey::new(vec![public.into()], key)))
}

/// Accepts a peer that has this public key, and signs the handshake with it.
#[derive(Debug)]
struct OnlyKey {
    key: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl OnlyKey {
    fn check(&self, offered: &CertificateDer<'_>) -> Result<(), Error> {
        if *offered == self.key { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// The methods that rustls's two verifier traits have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("only TLS 1.3 is spoken".into()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = self.key.as_ref().into();
            crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for OnlyKey {
    fn verify_server_cert(
        &self,
        offered: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(offered).map(|()| ServerCertVerified::assertion())
    }

    signature_checks!();
}

impl ClientCertVerifier for OnlyKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        offered: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(offered).map(|()| ClientCertVerified::assertion())
    }

    signature_checks!();
}
