//! Decides whether Spring Security's context is a login, and whose.

use std::collections::BTreeSet;

use serde_json::Value;

const FACTOR_PREFIX: &str = "FACTOR_";

/// Their constructors set `authenticated`, so Spring's JSON leaves it out.
const ALWAYS_AUTHENTICATED_CLASSES: [&str; 5] = [
    "org.springframework.security.authentication.ott.OneTimeTokenAuthentication",
    "org.springframework.security.oauth2.client.authentication.OAuth2AuthenticationToken",
    "org.springframework.security.saml2.provider.service.authentication.Saml2AssertionAuthentication",
    "org.springframework.security.saml2.provider.service.authentication.Saml2Authentication",
    WEBAUTHN_CLASS,
];
const WEBAUTHN_CLASS: &str =
    "org.springframework.security.web.webauthn.authentication.WebAuthnAuthentication";

/// An `Authentication` that is authenticated and not anonymous.
pub struct Authentication<'a>(&'a Value);

impl<'a> Authentication<'a> {
    pub fn from_context(context: &'a Value) -> Option<Self> {
        let authentication = Self(&context["authentication"]);
        let class = authentication.0["@class"].as_str()?;
        let is_authenticated = match authentication.0.get("authenticated") {
            Some(flag) => flag == true,
            None => ALWAYS_AUTHENTICATED_CLASSES.contains(&class),
        };
        // JSON does not name superclasses, so there only the role marks a subclass as anonymous.
        let is_anonymous = authentication.is_instance_of("AnonymousAuthenticationToken")
            || authentication.has_authorities(&["ROLE_ANONYMOUS"]);
        (is_authenticated && !is_anonymous).then_some(authentication)
    }

    pub fn get_user(&self) -> Option<&'a str> {
        let principal = &self.0["principal"];
        let oauth_name = || principal["attributes"][principal["nameAttributeKey"].as_str()?].as_str();
        // In other principals, `name` may be a display name that the user chose.
        let passkey_name = || principal["name"].as_str().filter(|_| self.is_instance_of(WEBAUTHN_CLASS));
        principal.as_str().or(principal["username"].as_str()).or_else(oauth_name).or_else(passkey_name)
    }

    pub fn has_authorities(&self, required: &[impl AsRef<str>]) -> bool {
        let granted = self.list_authorities().unwrap_or_default();
        required.iter().all(|name| granted.contains(name.as_ref()))
    }

    /// The session does not record how many factors the app demands. A remember-me cookie is issued
    /// after the first factor, and restores none.
    pub fn may_lack_second_factor(&self) -> bool {
        self.is_instance_of("RememberMeAuthenticationToken")
            || self.list_authorities().is_none_or(|granted| {
                granted.iter().filter(|name| name.starts_with(FACTOR_PREFIX)).count() == 1
            })
    }

    fn is_instance_of(&self, class_suffix: &str) -> bool {
        let superclasses = self.0["@superclasses"].as_array().into_iter().flatten();
        let mut classes = superclasses.chain([&self.0["@class"]]).filter_map(Value::as_str);
        classes.any(|class| class.ends_with(class_suffix))
    }

    /// `None` if `authorities` is not a collection of a known class.
    fn list_authorities(&self) -> Option<BTreeSet<&'a str>> {
        let authorities = match self.0["authorities"].as_array()?.as_slice() {
            // Jackson puts the collection's class first.
            [Value::String(_), Value::Array(authorities)] => authorities,
            authorities => authorities,
        };
        Some(authorities.iter().filter_map(get_authority_name).collect())
    }
}

fn get_authority_name(authority: &Value) -> Option<&str> {
    // The last two are an enum constant in the JDK's format and in Jackson's.
    [&authority["authority"], &authority["role"], &authority["name"], &authority[1]]
        .into_iter()
        .find_map(Value::as_str)
}
